"""The Rust core. Private: it changes with the Python code beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, final

from saltext.hotpath._broker.addresses import Address
from saltext.hotpath._broker.keys import Keys
from saltext.hotpath._broker.queue import Settings
from saltext.hotpath._broker.report import Statistics
from saltext.hotpath._git.fileserver import Layer
from saltext.hotpath._git.options import Connection
from saltext.hotpath._git.pillar import Layout

__all__ = [
    "ClientHandle",
    "EventLoopDriver",
    "GitError",
    "GitHealth",
    "GitLock",
    "GitLockGuard",
    "GitLockHolder",
    "GitRemote",
    "GitReport",
    "GitSaltenv",
    "GitSnapshot",
    "GitUpdates",
    "InternalError",
    "RequestFailure",
    "ServiceTracker",
    "WatchRule",
    "Watcher",
    "WorkerLink",
    "__version__",
    "_panic",
    "decode_payload",
    "die_with_parent",
    "encode_payload",
    "is_complete_payload",
    "library_versions",
    "reconnect_delay",
    "request_counters",
    "run_broker",
    "share_request_counters",
]

__version__: str

def library_versions() -> dict[str, str]:
    """Return the version of each C library that is linked in."""

class InternalError(RuntimeError):
    """Native code panicked."""

def _panic(message: str) -> None:
    """Panic, so that a test can see it arrive as `InternalError`."""

@final
class WatchRule:
    """One path of an inotify beacon with its options. Invalid ones raise `ValueError`."""

    def __new__(
        cls,
        path: str,
        *,
        mask: Sequence[str],
        recurse: bool,
        auto_add: bool,
        coalesce: bool,
        exclude: Sequence[str],
        exclude_regex: Sequence[str],
    ) -> WatchRule: ...

@final
class Watcher:
    """An inotify instance, and a thread that turns its events into a backlog.

    In a forked child, every method raises `RuntimeError`.
    """

    def __new__(cls) -> Watcher: ...
    def configure(
        self, rules: Sequence[WatchRule], *, job_folder: str | None, backlog: int
    ) -> None:
        """Watch `rules`. With Salt's `job_folder`, drop the changes made during state runs."""

    def tick(self, kind: Literal["waiting", "due", "state_run"]) -> list[str]:
        """Wait up to a second for the thread to catch up, and return the warnings to log.

        `kind` is what Salt did with the beacon in this tick: nothing, asked it for events, or
        skipped it because of a state run.
        """

    def take(
        self, share: int, limit: int, max_event: int, overhead: int
    ) -> tuple[list[dict[str, Any]], int]:
        """Remove the oldest due events, and return them with their cost in bytes.

        The cost is about `share`, and at most `limit`. Each event costs its text plus `overhead`.
        One that would cost more than `max_event` is shortened, with a warning at the next tick.
        """

    def stats(self) -> dict[str, int]:
        """Return the counters for the status, such as ``watches``. ``stalled`` is 0 or 1."""

    def close(self) -> None:
        """Stop the thread and close the inotify instance."""

@final
class ServiceTracker:
    """The last status of each service of one service beacon."""

    def __new__(cls) -> ServiceTracker: ...
    def observe(
        self,
        service: str,
        status: bool | dict[str, bool],
        now: float,
        *,
        onchangeonly: bool,
        emitatstartup: bool,
        delay: float,
        is_running_state: bool | None,
    ) -> bool:
        """Record `status` at the monotonic time `now`, and return whether to fire an event."""

@final
class GitLock:
    """One of Salt's git lock files. Acquiring it also cleans up `git_dir` after a dead holder."""

    def __new__(
        cls,
        path: str,
        *,
        machine_id: str | None = None,
        global_lock: bool = True,
        git_dir: str | None = None,
    ) -> GitLock: ...
    def holder(self) -> GitLockHolder | None:
        """Return the holder, or None if there is no lock file. This never waits."""

    def needs_recovery(self) -> bool:
        """Return whether a recovery was deferred, so that the next holder must retry it."""

    def acquire(self) -> GitLockGuard | GitLockHolder:
        """Take the lock, or return its holder. ``ENOLCK`` means a filesystem without locks."""

@final
class GitLockGuard:
    """An acquired lock. Dropping the guard releases it. A forked child's copy does nothing."""

    @property
    def predecessor(self) -> GitLockHolder | None:
        """The dead holder from whom the lock was taken over."""

    @property
    def removed_git_locks(self) -> list[Path]:
        """Git's stale lock files, such as ``index.lock``, that the acquisition removed."""

    @property
    def kept_git_locks(self) -> list[tuple[Path, int]]:
        """Git's lock files that were left in place, each with the pid of a git that may own it."""

    @property
    def finished_deferred_recovery(self) -> bool:
        """Whether the acquisition completed a recovery that an earlier holder had deferred."""

    def is_held(self) -> bool:
        """Return False in a forked child, and once the lock has been cleared or released."""

    def release(self) -> None: ...
    def abandon(self) -> None:
        """Release the kernel lock but leave the file, so that the next holder does a recovery."""

    def make_manual(self) -> None:
        """Turn the lock into a manual lock, which stays until its file is removed."""

@final
class GitLockHolder:
    """The owner of a lock file. `str` describes the owner and the lock's age."""

    @property
    def state(self) -> Literal["running", "manual", "elsewhere", "blank", "dead"]: ...
    @property
    def pid(self) -> int | None: ...
    @property
    def machine_id(self) -> str | None: ...
    @property
    def age(self) -> float:
        """Seconds since the lock was taken."""

class GitError(OSError):
    """A remote's cache cannot be read or written."""

@final
class GitRemote:
    """One remote's cache. Every read sees what was last published, and waits for nobody."""

    def __new__(cls, cache: str, role: str, identity: str, connection: Connection) -> GitRemote: ...
    @staticmethod
    def role_folder(cache: str, role: str) -> str:
        """Return the folder that holds the caches of all the remotes of `role`."""
    @staticmethod
    def redact(text: str) -> str:
        """Hide all of a URL that may be a password or a token."""
    @staticmethod
    def without_login(text: str) -> str:
        """Hide only what is certain to be one, so that different URLs stay different."""
    @property
    def folder(self) -> str: ...
    def lock_path(self) -> str:
        """Return the path of the update lock, whose folder then exists."""
    def health(self) -> GitHealth: ...
    def cache_size(self) -> int:
        """Return the bytes in the cache's files. This visits each one."""
    def last_filled(self) -> float:
        """Return the time of the last publication or import, or 0."""
    def revision(self) -> int | None:
        """Return a number that changes when the refs may have, or None if there is no cache."""
    def names(self, ref_types: list[str]) -> list[str]:
        """Return the names of the branches and tags."""
    def commit(self, name: str, ref_types: list[str], configured: bool) -> str | None:
        """Resolve a name. Only a `configured` one may be ``HEAD`` or like ``origin/main``."""
    def may_hide(self, name: str, ref_types: list[str]) -> bool:
        """Return whether `name` may be the id of a commit that lies beyond the cache's depth."""
    def snapshot(self, reference: str, commit: str, layout: Layout) -> GitSnapshot | None:
        """Return the commit's root as real files, unless it has no such folder.

        It waits for up to 20 seconds if another process is writing the same files.
        """
    def last_snapshot(self, reference: str, layout: Layout) -> GitSnapshot | None:
        """Return what `snapshot` last returned for `reference`. This needs no free space."""
    def export(self, commit: str, target: str) -> None:
        """Make `target` a checkout of the commit, in one step."""
    def chunk(self, blob: str, offset: int, length: int) -> bytes: ...
    def digest(self, blob: str, algorithm: str) -> str | None:
        """Return a blob's hash, unless the algorithm is a rare one."""
    def take_warnings(self) -> list[str]:
        """Return what the reads since the last call found worth telling the operator."""

@final
class GitHealth:
    """How a remote's updates have gone, whichever process made them. Times are Unix times."""

    @property
    def last_success(self) -> float | None:
        """When the last update that succeeded began."""
    @property
    def last_error(self) -> str | None:
        """It stays after a recovery."""
    @property
    def last_error_time(self) -> float | None: ...
    @property
    def failing_since(self) -> float | None: ...
    @property
    def duration(self) -> float | None: ...

@final
class GitSnapshot:
    """A folder that no update changes or removes while this object lives."""

    @property
    def path(self) -> str: ...
    def damage(self) -> str | None:
        """Return the first path that is no longer as it was written, if there is one."""

@final
class GitSaltenv:
    """One saltenv of the file server. The first layer that has a path serves it."""

    def __new__(cls, name: str, layers: list[Layer]) -> GitSaltenv: ...
    def exists(self) -> bool: ...
    def cut_short(self) -> list[str]:
        """Return the folders of the remotes whose depth may hide the commit that it names."""
    def find(self, path: str) -> tuple[str, int] | None:
        """Return ``<remote's folder>/<folder>/<blob id>``, which holds the file, and its mode."""
    def lists(self) -> tuple[list[str], list[str], dict[str, str]]:
        """Return the files, the folders, and where each symlink points."""

@final
class GitReport:
    """How one update ended."""

    @property
    def place(self) -> int:
        """Its place in the list of updates."""
    @property
    def outcome(self) -> Literal["changed", "unchanged", "locked", "failed"]: ...
    @property
    def reason(self) -> str:
        """Why it was locked out, or failed."""
    @property
    def notices(self) -> list[str]: ...
    @property
    def started_failing(self) -> bool: ...
    @property
    def recovered_after(self) -> float | None:
        """For how many seconds the remote had been failing, if this update ended that."""
    @property
    def dead_holder(self) -> tuple[int | None, float] | None:
        """The pid in a lock that it took over, and that lock's age."""

@final
class GitUpdates:
    """Updates that run side by side, each on an occasion that decides how long it waits.

    It is ``due``, ``requested``, ``incidental`` (a reader makes it on its way), ``missing`` (a
    reader has no cache), ``lacking <ref>``, ``preferred <ref>`` (a reader lacks it but has a
    fallback), ``history`` (a reader lacks an old commit), or ``import <path of stock's clone>``.
    """

    def __new__(cls, updates: list[tuple[GitRemote, str]], most_at_once: int) -> GitUpdates: ...
    def advance(self) -> list[GitReport] | None:
        """Wait a moment, and return the updates that ended, or None once all have."""
    def close(self) -> None:
        """Cancel the updates that have not ended."""

def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent`, which forked it, ends."""

@final
class RequestFailure:
    """Why a request ended with no reply."""

    TimedOut: ClassVar[RequestFailure]
    Disconnected: ClassVar[RequestFailure]
    Closed: ClassVar[RequestFailure]
    BacklogFull: ClassVar[RequestFailure]
    BadAddress: ClassVar[RequestFailure]
    OutOfMemory: ClassVar[RequestFailure]

@final
class EventLoopDriver:
    """Runs the request clients of one event loop. Nothing blocks, and any thread may call."""

    def __new__(cls) -> EventLoopDriver: ...
    def fileno(self) -> int:
        """Return a descriptor that is readable whenever `run_once` has work to do."""

    def run_once(self) -> list[tuple[int, bytes | RequestFailure]]:
        """Handle ready sockets and timers. Return the id and outcome of each finished request."""

    def open(
        self,
        address: str,
        fallback_address: str | None,
        keepalive: tuple[int, int, int, int],
        max_backlog: int,
    ) -> ClientHandle:
        """Add a client. `keepalive` is (on, idle, count, interval), with -1 for the default."""

@final
class ClientHandle:
    """One client of an `EventLoopDriver`. Dropping it closes the client.

    In a forked child, its methods do nothing.
    """

    def connect(self) -> None:
        """Start connecting now, instead of when the first request is submitted."""

    def submit(self, request_id: int, payload: bytes, timeout: float | None) -> None:
        """Queue a request. Requests are sent in the order of their ids."""

    def cancel(self, request_id: int) -> None:
        """Drop a request without an outcome. Do nothing if it has already ended."""

    def close(self) -> None:
        """Close the client, and fail every pending request with `RequestFailure.Closed`."""

def reconnect_delay(failures: int, initial: float, max_delay: float) -> float:
    """Return the seconds to wait after consecutive `failures`: exponential back-off with jitter."""

def request_counters() -> dict[str, int]:
    """Return how many requests, replies, timeouts and reconnects this process has had."""

def share_request_counters(path: Path) -> None:
    """Keep the counters in the new file `path` from now on, shared with all forked children."""

def run_broker(
    settings: Settings,
    keys: Keys,
    warn: Callable[[str], None],
    report: Callable[[Statistics], None],
) -> None:
    """Run the broker's event loop on this thread, until a signal handler raises.

    `warn` gets each warning to log. `report` gets the statistics about once a second.
    """

@final
class WorkerLink:
    """A worker's connection to the broker. `OSError` means that the broker is not there."""

    def __new__(cls, address: Address) -> WorkerLink: ...
    def fileno(self) -> int: ...
    def receive(self) -> tuple[bytes, bool, float] | None:
        """Return ``(request, is_signed_in, queued_for)``, or None until a whole request is there.

        `queued_for` is the seconds in the queue that must not count towards the request's age.
        `MemoryError` means that the request did not fit in memory, and has had an error reply.
        """

    def reply(self, body: bytes, is_rendered_pillar: bool) -> None:
        """Reply to the last request. The broker caches a rendered pillar for a late retry."""

def encode_payload(value: object, use_bin_type: bool) -> Any:
    """Return what ``salt.payload.dumps`` would, or `NotImplemented`."""

def decode_payload(
    message: bytes, has_encoding: bool, raw: bool, limits: dict[str, int] | None
) -> Any:
    """Return what ``salt.payload.loads`` would under msgpack's `limits`, or `NotImplemented`."""

def is_complete_payload(message: bytes) -> bool:
    """Return whether `message` begins with one complete msgpack value."""
