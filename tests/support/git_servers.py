"""Servers of git repositories on loopback: git's daemon and HTTP backend, and OpenSSH's sshd."""

import base64
import contextlib
import functools
import getpass
import gzip
import http.server
import os
import select
import shutil
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
import urllib.parse
from pathlib import Path

HOST = "127.0.0.1"


class Server(socketserver.ThreadingTCPServer):
    """Serves on a free port from the moment that it is made, until its ``with`` block ends."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__((HOST, 0), handler)
        self.port = self.server_address[1]
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Stay quiet: the tests expect clients to hang up on some of these servers."""


class Inetd(Server):
    """Runs `command` on each connection."""

    def __init__(self, command):
        self.command = command
        super().__init__()

    def finish_request(self, request, client_address):
        quiet = subprocess.DEVNULL
        subprocess.run(self.command, stdin=request, stdout=request, stderr=quiet, timeout=120)


class GitDaemon(Inetd):
    def __init__(self, root):
        super().__init__(["git", "daemon", "--inetd", "--export-all", f"--base-path={root}"])
        self.url = f"git://{HOST}:{self.port}"


class Relay(Server):
    """A TCP relay to `port`. `rate` limits its replies in bytes a second, and 0 blocks them."""

    #: Whether `rate` limits what the client sends too.
    limits_both_ways = False

    def __init__(self, port, rate=None, delay=0):
        self.target, self.rate, self.delay = port, rate, delay
        self.connections = 0
        super().__init__()

    def finish_request(self, request, client_address):
        self.connections += 1
        time.sleep(self.delay)
        with socket.create_connection((HOST, self.target)) as upstream:
            self.pump(request, upstream)

    def pump(self, client, upstream):
        while not self.closed.is_set():
            rate = self.rate
            ends = [client] if rate == 0 else [client, upstream]
            for ready in select.select(ends, [], [], 0.05)[0]:
                is_slow = rate and (ready is upstream or self.limits_both_ways)
                data = ready.recv(max(1, rate // 20) if is_slow else 65536)
                if not data:
                    return
                (client if ready is upstream else upstream).sendall(data)
                if is_slow:
                    time.sleep(len(data) / rate)


class Proxy(Relay):
    """An HTTP proxy that connects only to loopback, and requires `login` if that is set."""

    def __init__(self, login=None):
        self.login = login
        self.methods = []
        super().__init__(None)

    def finish_request(self, request, client_address):
        while True:
            head = b""
            while not head.endswith(b"\r\n\r\n"):
                head += (byte := request.recv(1))
                if not byte:
                    return
            if not self.login or f"Proxy-Authorization: {_basic(self.login)}" in head.decode():
                break
            request.sendall(
                b"HTTP/1.1 407 ?\r\nProxy-Authenticate: Basic realm=x\r\nContent-Length: 0\r\n\r\n"
            )
        method, target, _ = head.decode().split(" ", 2)
        self.methods.append(method)
        port = urllib.parse.urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with socket.create_connection((HOST, port)) as upstream:
            if method == "CONNECT":
                request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(head)
            self.pump(request, upstream)


def _basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


class HttpServer(Server):
    """Serves the repositories under `root` by smart HTTP, and requires `login` if that is set."""

    def __init__(self, root, login=None, certificate=None, redirect=None):
        self.root, self.login, self.redirect = root, login, redirect
        #: Each Authorization header that was received.
        self.logins = []
        self.tls = None
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        super().__init__(_Backend)
        self.url = f"{'https' if certificate else 'http'}://{HOST}:{self.port}"

    def finish_request(self, request, client_address):
        with self.tls.wrap_socket(request, server_side=True) if self.tls else request as stream:
            super().finish_request(stream, client_address)

    def challenge(self, authorization):
        """Return the ``WWW-Authenticate`` header for a request, or None to let it pass."""
        return "Basic realm=git" if self.login and authorization != _basic(self.login) else None

    def run_git(self, method, url, content_type, body):
        cgi = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "REQUEST_METHOD": method,
            "CONTENT_TYPE": content_type,
        }
        command = ["git", "http-backend"]
        return subprocess.run(command, input=body, env=cgi, capture_output=True).stdout


class NtlmServer(HttpServer):
    """Offers only the login `scheme`, and lets in whoever completes an NTLM handshake."""

    def __init__(self, root, scheme):
        self.scheme = scheme
        super().__init__(root)

    def challenge(self, authorization):
        if not (authorization or "").startswith("NTLM "):
            return self.scheme
        if base64.b64decode(authorization[5:])[8] == 3:
            return None
        message = struct.pack("<8sI8xI8s16x", b"NTLMSSP", 2, 0x80201, os.urandom(8))
        return f"NTLM {base64.b64encode(message).decode()}"


class DumbHttpServer(HttpServer):
    """Serves the files of one repository as they are."""

    def __init__(self, repository):
        self.repository = repository
        super().__init__(repository.path / ".git")

    def run_git(self, method, url, content_type, body):
        self.repository.git("update-server-info")
        path = self.root / url.path[1:]
        if not path.is_file():
            return b"Status: 404\r\n\r\n"
        return b"Content-Type: text/plain\r\n\r\n" + path.read_bytes()


class _Backend(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    #: An NTLM login lasts as long as its connection.
    is_signed_in = False

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        server.logins.extend(self.headers.get_all("Authorization", []))
        if not self.is_signed_in and (challenge := server.challenge(self.headers["Authorization"])):
            return self.reply(401, {"WWW-Authenticate": challenge})
        self.is_signed_in = isinstance(server, NtlmServer)
        if server.redirect:
            return self.reply(302, {"Location": server.redirect + self.path})
        request = (self.command, url, self.headers.get("Content-Type", ""), body)
        head, _, content = server.run_git(*request).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return self.reply(int(headers.pop("Status", "200")[:3]), headers, content)

    do_POST = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def make_certificate(path):
    """Write a self-signed certificate for loopback at `path`, and its key beside it."""
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={os.urandom(8).hex()} -addext subjectAltName=IP:{HOST},DNS:git.invalid"  # noqa: E501
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return path


@functools.cache
def _sshd():
    finder = Path(__file__).parents[2] / "ci" / "find-sshd"
    return Path(subprocess.run([finder], check=True, stdout=subprocess.PIPE, text=True).stdout[:-1])


def openssh(program):
    """Return the path of the machine's `program`, or of the one that came with a fetched sshd."""
    return shutil.which(program) or _sshd().with_name(program)


def ssh_keygen(*arguments):
    subprocess.run([openssh("ssh-keygen"), "-q", *arguments], check=True, capture_output=True)


def make_key(path, kind="ed25519", passphrase=""):
    """Write an SSH key at `path`, and its public half at ``<path>.pub``."""
    for old in (path, Path(f"{path}.pub")):
        old.unlink(missing_ok=True)
    bits = ["-b", "2048"] if kind == "rsa" else []
    ssh_keygen("-t", kind, *bits, "-a", "1", "-N", passphrase, "-f", path)
    return path


class Sshd(Inetd):
    """An sshd with two types of host key. `user` may log in with any key passed to `allow`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.change_host_keys()
        (folder / "config").write_text(
            f"HostKey {folder}/ed25519\nHostKey {folder}/ecdsa\n"
            f"AuthorizedKeysFile {folder}/allowed\nStrictModes no\nPasswordAuthentication no\n"
            f"SetEnv PATH={Path(shutil.which('git')).parent}:/usr/bin:/bin\n"
        )
        self.user = getpass.getuser()
        command = [_sshd(), "-i", "-e", "-f", folder / "config"]
        if os.geteuid() == 0:
            # As root, sshd needs an account and a folder that only its package creates. So it runs
            # as a plain user, in namespaces of its own.
            self.user = "git"
            (folder / "passwd").write_text(f"git:x:1000:1000::{folder}:/bin/sh\n")
            script = 'mount --bind "$0" /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'  # noqa: E501
            command = ["unshare", "-Urm", "sh", "-c", script, folder / "passwd", *command]
        super().__init__(command)
        self.url = f"ssh://{self.user}@{HOST}:{self.port}"

    def change_host_keys(self):
        for kind in ("ed25519", "ecdsa"):
            make_key(self.folder / kind, kind)

    def known_hosts_line(self, kind):
        return f"[{HOST}]:{self.port} {(self.folder / f'{kind}.pub').read_text()}"

    def allow(self, key):
        with (self.folder / "allowed").open("a") as allowed:
            allowed.write(Path(f"{key}.pub").read_text())
        return str(key)


@contextlib.contextmanager
def closed_port():
    """Yield a port on which connections are refused, and that nothing else can take."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]
