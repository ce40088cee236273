//! Runs a program that cannot outlive its caller, and whose children cannot either.
//!
//! The program runs below a small shell script, in a new session. So it has no terminal to prompt
//! on, and shares a process group only with its own children. The script holds one end of a socket,
//! and kills that group when the other end closes, which the kernel does if this process dies.
//!
//! The exit status comes over the same socket, because Salt may reap our child or ignore `SIGCHLD`.
//!
//! `std::process` can neither start a session nor reset the signal mask without a real `fork`, which
//! would copy the master's page tables and run the handlers of [`super::fork`].
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_short};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::{env, iter, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, ioctl_fionbio, ioctl_fionread, read, write};
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid, waitpid};

use super::fork::PrivateFd;

/// Descriptor 3 is the socket. A line from it ends the watch without a kill.
const SUPERVISOR: &str = r#"cd /
{ read -r line <&3 || kill -s KILL 0; } >/dev/null 2>&1 &
"$@" 3<&-
echo $? >&3
wait"#;

/// The number under which the program inherits [`Command::attachment`].
pub const ATTACHMENT_FD: c_int = 4;

/// The status with which a shell reports that it did not find the program.
pub const NOT_FOUND: u8 = 127;

/// The longest time between two calls of a caller's `check`.
const POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 20_000_000,
};

/// Only the end of the standard error is kept, since a peer may be able to fill it without limit.
const MAX_STDERR: usize = 16 << 10;

/// A program to run in the folder `/`. Not `Debug`, because its environment may hold secrets.
pub struct Command {
    /// The program, which is looked up in the `PATH` of `env`, and its arguments.
    pub args: Vec<OsString>,
    /// The whole environment. It starts as a copy of this process's.
    pub env: BTreeMap<OsString, OsString>,
    /// The standard input.
    pub input: Vec<u8>,
    /// An open file for the program to inherit as [`ATTACHMENT_FD`].
    pub attachment: Option<PrivateFd<OwnedFd>>,
}

#[derive(Debug, Default)]
pub struct Output {
    /// As a shell reports it: [`NOT_FOUND`], or 128 plus the number of a fatal signal.
    pub status: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Command {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            args: vec![program.as_ref().to_owned()],
            env: env::vars_os().collect(),
            input: Vec::new(),
            attachment: None,
        }
    }

    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        self.args.extend(args);
        self
    }

    pub fn env(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.into(), value.as_ref().to_owned());
        self
    }

    /// Runs the program to its end, and calls `check` with its process group at least every 20 ms.
    ///
    /// If `check` or the program fails, the whole group is killed. What a successful program leaves
    /// running, such as a shared SSH connection, is neither killed nor waited for.
    ///
    /// The program runs as this process's user, even inside [`Owner::run`](super::owner::Owner::run).
    pub fn run<E: From<io::Error>>(
        &self,
        mut check: impl FnMut(Pid) -> Result<(), E>,
    ) -> Result<Output, E> {
        let mut child = Child::spawn(self)?;
        let (mut input, mut output) = (&self.input[..], Output::default());
        loop {
            check(child.group)?;
            if let Some(status) = child.exchange(&mut input, &mut output)? {
                child.is_released = status == 0 && write(&*child.socket, b"\n").is_ok();
                return Ok(Output { status, ..output });
            }
        }
    }
}

/// A running supervisor, and our ends of its descriptors. A pipe is `None` once it has ended.
struct Child {
    group: Pid,
    stdin: Option<PrivateFd<OwnedFd>>,
    stdout: Option<PrivateFd<OwnedFd>>,
    stderr: Option<PrivateFd<OwnedFd>>,
    socket: PrivateFd<OwnedFd>,
    is_released: bool,
}

impl Child {
    fn spawn(command: &Command) -> io::Result<Self> {
        let (stdin, its_stdin) = channel(|| io::pipe().map(|(reader, writer)| (writer, reader)))?;
        let (stdout, its_stdout) = channel(io::pipe)?;
        let (stderr, its_stderr) = channel(io::pipe)?;
        let (socket, its_socket) = channel(UnixStream::pair)?;
        let attachment = command.attachment.as_ref();
        let attachment = attachment.map(|file| PrivateFd::create(|| renumber(file.as_fd())));
        let attachment = attachment.transpose()?;
        let inherited = [&its_stdin, &its_stdout, &its_stderr, &its_socket];
        let inherited = inherited.into_iter().chain(&attachment);

        let shell = ["sh", "-c", SUPERVISOR, "hotpath"].map(OsString::from);
        let args = c_strings(shell.iter().chain(&command.args).cloned())?;
        let env = command.env.iter();
        let env = env.map(|(name, value)| [&**name, value].join(OsStr::new("=")));
        let env = c_strings(env)?;
        Ok(Self {
            group: spawn_shell(&args, &env, inherited.map(|end| end.as_fd()))?,
            stdin: Some(stdin),
            stdout: Some(stdout),
            stderr: Some(stderr),
            socket,
            is_released: false,
        })
    }

    /// Waits briefly, and moves what data it can. Returns the program's status once it has ended.
    fn exchange(&mut self, input: &mut &[u8], output: &mut Output) -> io::Result<Option<u8>> {
        if let Some(stdin) = &self.stdin {
            match write(&**stdin, input) {
                Ok(count) => *input = &input[count..],
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed its input.
                Err(_) => *input = &[],
            }
        }
        self.stdin.take_if(|_| input.is_empty());

        let readers = self.stdout.iter().chain(&self.stderr).chain([&self.socket]);
        let readers = readers.map(|end| PollFd::new(&**end, PollFlags::IN));
        let writer = self.stdin.iter();
        let writer = writer.map(|end| PollFd::new(&**end, PollFlags::OUT));
        let mut ends: Vec<_> = readers.chain(writer).collect();
        match poll(&mut ends, Some(&POLL_INTERVAL)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }

        // The status is read first: once it is there, the pipes hold all of the program's output.
        let mut status = Vec::new();
        let is_supervised = read_available(&self.socket, &mut status)?;
        for (pipe, data) in [
            (&mut self.stdout, &mut output.stdout),
            (&mut self.stderr, &mut output.stderr),
        ] {
            if let Some(open) = pipe
                && !read_available(open, data)?
            {
                *pipe = None;
            }
        }
        let excess = output.stderr.len().saturating_sub(MAX_STDERR);
        output.stderr.drain(..excess);
        if !is_supervised {
            return Err(io::Error::other("a subprocess was killed"));
        }
        Ok(String::from_utf8_lossy(&status).trim().parse().ok())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let (group, options) = (self.group, WaitOptions::empty());
        if self.is_released {
            while matches!(waitpid(Some(group), options), Err(Errno::INTR)) {}
            return;
        }
        let _ = kill_process_group(group, Signal::KILL);
        // If this process is a container's init, it inherits the orphans and must reap them too.
        while matches!(waitpgid(group, options), Ok(_) | Err(Errno::INTR)) {}
    }
}

/// Creates a pipe or a socket pair, and returns our end, which does not block, and the child's.
fn channel<A: Into<OwnedFd>, B: Into<OwnedFd>>(
    create: impl FnOnce() -> io::Result<(A, B)>,
) -> io::Result<(PrivateFd<OwnedFd>, PrivateFd<OwnedFd>)> {
    PrivateFd::create_pair(|| {
        let (ours, theirs) = create()?;
        let (ours, theirs) = (ours.into(), theirs.into());
        ioctl_fionbio(&ours, true)?;
        Ok((ours, renumber(theirs.as_fd())?))
    })
}

/// A duplicate whose number is none of those that the child's descriptors will get.
fn renumber(descriptor: BorrowedFd) -> io::Result<OwnedFd> {
    Ok(fcntl_dupfd_cloexec(descriptor, ATTACHMENT_FD + 1)?)
}

/// Appends all that `source` holds now to `data`. Returns whether more may follow.
fn read_available(source: &OwnedFd, data: &mut Vec<u8>) -> io::Result<bool> {
    let available = usize::try_from(ioctl_fionread(source)?).map_err(io::Error::other)?;
    let mut buffer = vec![0; available.max(64)];
    match read(source, &mut buffer[..]) {
        Ok(count) => {
            data.extend(&buffer[..count]);
            Ok(count > 0)
        }
        Err(Errno::AGAIN | Errno::INTR) => Ok(true),
        Err(errno) => Err(errno.into()),
    }
}

fn c_strings(texts: impl Iterator<Item = OsString>) -> io::Result<Vec<CString>> {
    let strings = texts.map(|text| CString::new(text.as_bytes()));
    let strings = strings.collect::<Result<_, _>>();
    strings.map_err(|_| io::Error::other("a subprocess cannot be given a null character"))
}

/// Starts `/bin/sh` in a new session, with `inherited` as its descriptors from 0 on, and with no
/// signal blocked or ignored.
fn spawn_shell<'a>(
    args: &[CString],
    env: &[CString],
    inherited: impl Iterator<Item = BorrowedFd<'a>>,
) -> io::Result<Pid> {
    // The `libc` crate gives these flags different types on different targets.
    const NEW_GROUP: c_short = 0x02;
    const RESET_SIGNALS: c_short = 0x04 | 0x08;
    const NEW_SESSION: c_short = 0x80;
    let pointers = |strings: &[CString]| -> Vec<*mut c_char> {
        let strings = strings.iter().map(|string| string.as_ptr().cast_mut());
        strings.chain(iter::once(ptr::null_mut())).collect()
    };
    let (args, env, mut pid) = (pointers(args), pointers(env), 0);
    let (mut actions, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let mut signals = MaybeUninit::uninit();
    // SAFETY: each structure is initialised before its use, which on Linux cannot fail, and is
    // destroyed once. Both arrays end with a null, and their strings outlive the call.
    let errno = unsafe {
        let (actions, attributes) = (actions.as_mut_ptr(), attributes.as_mut_ptr());
        libc::posix_spawn_file_actions_init(actions);
        libc::posix_spawnattr_init(attributes);
        libc::sigemptyset(signals.as_mut_ptr());
        libc::posix_spawnattr_setsigmask(attributes, signals.as_ptr());
        libc::sigfillset(signals.as_mut_ptr());
        libc::posix_spawnattr_setsigdefault(attributes, signals.as_ptr());
        let mut errno = libc::posix_spawnattr_setflags(attributes, RESET_SIGNALS | NEW_SESSION);
        if errno == libc::EINVAL {
            // A glibc before 2.26 cannot start a session. A daemon has no terminal in any case.
            errno = libc::posix_spawnattr_setflags(attributes, RESET_SIGNALS | NEW_GROUP);
        }
        for (source, target) in inherited.zip(0..) {
            let added = libc::posix_spawn_file_actions_adddup2(actions, source.as_raw_fd(), target);
            errno = errno.max(added);
        }
        if errno == 0 {
            let (shell, args, env) = (c"/bin/sh".as_ptr(), args.as_ptr(), env.as_ptr());
            errno = libc::posix_spawn(&raw mut pid, shell, actions, attributes, args, env);
        }
        libc::posix_spawn_file_actions_destroy(actions);
        libc::posix_spawnattr_destroy(attributes);
        errno
    };
    Pid::from_raw(pid).filter(|_| errno == 0).ok_or_else(|| {
        let cause = io::Error::from_raw_os_error(errno);
        io::Error::other(format!("cannot start /bin/sh: {cause}"))
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};
    use std::{fs, thread};

    use rustix::process::kill_process;

    use super::*;
    use crate::sys;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    fn run(command: &Command) -> Output {
        command.run(|_| io::Result::Ok(())).unwrap()
    }

    fn is_running(pid: &str) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
        stat.is_ok_and(|stat| !stat.contains(") Z "))
    }

    fn ends(pid: &str) -> bool {
        let start = Instant::now();
        while is_running(pid) && start.elapsed() < Duration::from_secs(20) {
            thread::yield_now();
        }
        !is_running(pid)
    }

    #[test]
    fn input_output_and_status_pass_whatever_their_size() {
        let mut command = shell("tee /dev/stderr; exit 3");
        command.input = vec![b'x'; 1 << 20];
        let output = run(&command);
        assert_eq!((output.status, output.stderr.len()), (3, MAX_STDERR));
        assert_eq!(output.stdout, command.input);
        assert_eq!(run(&Command::new("no-such-program")).status, NOT_FOUND);
    }

    #[test]
    fn the_program_gets_the_signals_that_our_thread_blocks_or_ignores() {
        for (name, number) in [("TERM", 15), ("PIPE", 13)] {
            let body = move || run(&shell(&format!("kill -s {name} $$"))).status;
            let thread = sys::thread::spawn("test", body).unwrap();
            assert_eq!(thread.join().unwrap(), 128 + number);
        }
    }

    #[test]
    fn only_a_successful_program_leaves_its_children_running() {
        let child_after = |status| {
            let output = run(&shell(&format!("sleep 600 & echo $!; exit {status}")));
            String::from_utf8(output.stdout).unwrap()
        };
        let survivor = child_after(0);
        assert!(ends(&child_after(1)));
        assert!(is_running(&survivor));
        let survivor = Pid::from_raw(survivor.trim().parse().unwrap()).unwrap();
        kill_process(survivor, Signal::KILL).unwrap();
    }

    #[test]
    fn a_failed_check_kills_the_children() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut command = shell(r#"sleep 600 & echo $! >"$FILE"; wait"#);
        command.env("FILE", file.path());
        let result = command.run(|_| match fs::read_to_string(&file)? {
            pid if pid.is_empty() => Ok(()),
            pid => Err(io::Error::other(pid)),
        });
        assert!(ends(&result.unwrap_err().to_string()));
    }
}
