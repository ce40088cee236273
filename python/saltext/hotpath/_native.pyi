"""The Rust core. Private: it changes with the Python code beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, final

from saltext.hotpath._broker.addresses import Address
from saltext.hotpath._broker.keys import Keys
from saltext.hotpath._broker.queue import Settings
from saltext.hotpath._broker.report import Statistics
from saltext.hotpath._git.changes import Announcer
from saltext.hotpath._git.fileserver import Layer
from saltext.hotpath._git.options import Connection
from saltext.hotpath._git.pillar import Layout
from saltext.hotpath._git.refusals import Fields as RefusedFields
from saltext.hotpath._git.signers import Signers

__all__ = [
    "BeaconJournal",
    "ClientHandle",
    "EventLoopDriver",
    "FetchReason",
    "GitCacheStatus",
    "GitError",
    "GitFetchPool",
    "GitHealth",
    "GitLock",
    "GitLockGuard",
    "GitLockHolder",
    "GitLookup",
    "GitRemote",
    "GitReport",
    "GitSaltenv",
    "GitSnapshot",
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
    "encode_overflow_event",
    "encode_payload",
    "git_cache_status",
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
        details: bool,
        checksum: bool,
        catch_up: bool,
    ) -> WatchRule: ...

@final
class Watcher:
    """One inotify beacon's watches, whose events a background task turns into a backlog.

    In a forked child, every method raises `RuntimeError`.
    """

    def __new__(cls) -> Watcher: ...
    def configure(
        self,
        rules: Sequence[WatchRule],
        *,
        own_files: Sequence[str],
        job_folder: str | None,
        backlog: int,
        inventory: str | None,
    ) -> None:
        """Watch `rules`, except for the paths that start with one of `own_files`.

        With Salt's `job_folder`, drop the changes made during state runs. `inventory` is the file
        for ``catch_up``, which is deleted if no rule has that option.
        """

    def begin_tick(self, kind: Literal["waiting", "due", "state_run"]) -> None:
        """Start the work that `tick` waits for, and return at once."""

    def tick(self, kind: Literal["waiting", "due", "state_run"]) -> list[str]:
        """Wait up to a second for the task to catch up, and return the warnings to log.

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

    def obstacles(self) -> dict[str, str]:
        """Return up to ten paths that could not be watched at the last tick, with their errors."""

    def begin_stop(self) -> None:
        """Start to queue every change so far and to write the inventory, and return at once."""

    def finish_stop(self, seconds: float) -> list[str]:
        """Wait up to `seconds` for the stop, which ends the watches. Return the warnings to log."""

    def close(self, *, keeps_inventory: bool) -> None:
        """End the watches of a beacon that has left the config."""

@final
class BeaconJournal:
    """Named queues of serialized events, and named states. A thread keeps them in `folder`.

    An event is pushed, taken and confirmed, in the same order. In a forked child, every method
    raises `RuntimeError`.
    """

    def __new__(cls, folder: str | None) -> BeaconJournal: ...
    def previous_ending(self) -> Literal["clean", "interrupted", "damaged"]:
        """Return how the last process left the file. Unless it is clean, events may be missing."""

    def push(self, queue: str, event: bytes, max_events: int, max_bytes: int) -> int:
        """Add `event`, and drop the oldest waiting events beyond the bounds. Return how many."""

    def mirror(self, queue: str, watcher: Watcher, max_bytes: int) -> None:
        """Keep a copy of each event that enters the watcher's backlog, to send after a restart."""

    def waiting(self, queue: str) -> int:
        """Return how many events have not been taken, copies aside."""

    def size(self, queue: str) -> int:
        """Return the bytes of all the queue's events, taken or not."""

    def backlogged(self) -> list[str]:
        """Return the queues in which events wait."""

    def take(self, queue: str, share: int, limit: int, overhead: int) -> tuple[list[bytes], int]:
        """Take the oldest waiting events, as `Watcher.take` does. They stay until `confirm`."""

    def take_file_events(
        self, queue: str, share: int, limit: int, max_event: int, overhead: int
    ) -> tuple[list[dict[str, Any]], int]:
        """Like `take`, for a watcher's copies from before a restart."""

    def mark_taken(self, queue: str, count: int) -> None:
        """Note that `count` events were taken from the queue's watcher."""

    def confirm(self, queue: str, count: int) -> None:
        """Remove the oldest `count` taken events."""

    def discard(self, queue: str) -> None:
        """Drop the events that have not been taken."""

    def states(self) -> dict[str, bytes]: ...
    def set_state(self, key: str, value: bytes) -> None:
        """Set a state, or delete it if `value` is empty."""

    def take_warnings(self) -> set[str]:
        """Return new warnings. Each completes the sentence "The beacons' journal ..."."""

    def wait_for_confirmations(self) -> None:
        """Wait up to a tenth of a second until the file has every confirmation."""

    def close(self) -> None:
        """Save everything and record a clean ending. Wait up to 5 seconds for the disk."""

def encode_overflow_event(path: bytes) -> bytes:
    """Return the ``IN_Q_OVERFLOW`` of a configured path, serialized like a watcher's copies."""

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
    """One remote and its cache. Each read sees the last publication, and waits for no update."""

    def __new__(cls, cache: str, role: str, identity: str, connection: Connection) -> GitRemote:
        """Touch no file. Remotes with the same `role` and `identity` share a folder in `cache`."""
    @staticmethod
    def role_folder(cache: str, role: str) -> str:
        """Return the folder that holds the caches of all the remotes of `role`."""
    @staticmethod
    def redact(text: str) -> str:
        """Hide every part of a URL that may be a password or a token."""
    @staticmethod
    def without_login(text: str) -> str:
        """Hide only what is certain to be a login, so that different URLs stay different."""
    @property
    def folder(self) -> str: ...
    def lock_path(self) -> str:
        """Create the cache's folder, and return the path of the update lock."""
    def health(self) -> GitHealth: ...
    def last_filled(self) -> float:
        """Return the Unix time of the last publication or import, or 0."""
    def revision(self) -> int | None:
        """Return a number that changes when the refs may have, or None if there is no cache."""
    def ref_names(self, ref_types: list[str]) -> list[str]:
        """Return the names of the branches and tags."""
    def commit(self, name: str, ref_types: list[str], configured: bool) -> str | None:
        """Resolve a name. Only a `configured` name may be ``HEAD`` or like ``origin/main``."""
    def may_be_beyond_depth(self, name: str, ref_types: list[str]) -> bool:
        """Return whether `name` may be the id of a commit that a shallow cache has not fetched."""
    def begin_lookup(self, name: str) -> GitLookup | None:
        """Start to look a ref up on the remote. None means that this process is backing off."""
    def is_lookup_conclusive(self, name: str) -> bool:
        """Return False if the remote has not said whether it has a ref that was looked up."""
    def snapshot(self, reference: str, commit: str, layout: Layout) -> GitSnapshot | None:
        """Check out the layout's root in `commit`. Return None if there is no such folder.

        It waits for up to 20 seconds if another process is writing the same files.
        """
    def last_snapshot(self, reference: str, layout: Layout) -> GitSnapshot | None:
        """Return what `snapshot` last returned for `reference`. This needs no free space."""
    def refused_refs(self) -> list[RefusedFields] | None:
        """What the remote's signers have refused. None unless they have verified the cache."""
    @staticmethod
    def withdraw(checkout: str) -> None:
        """Remove the files that git tracks in the folder `checkout`."""
    def export(self, commit: str, target: str) -> None:
        """Atomically replace the folder `target` with a checkout of the commit."""
    def chunk(self, blob: str, offset: int, length: int) -> bytes: ...
    def digest(self, blob: str, algorithm: str) -> str | None:
        """Return the hash of a blob's content, or None if the algorithm is not built in."""
    def take_warnings(self) -> list[str]:
        """Return the warnings for the operator that reads have collected since the last call."""

@final
class GitLookup:
    """A lookup of a missing ref that the back-off has allowed."""

    def finish(self, answered: bool) -> None:
        """Record whether the update succeeded. Its duration decides the next pause."""

@final
class GitHealth:
    """How a remote's updates have gone, whichever process made them. Times are Unix times."""

    @property
    def last_success(self) -> float | None:
        """When the last update that succeeded began."""
    @property
    def last_error(self) -> str | None:
        """The message of the last failure, which is kept after a recovery."""
    @property
    def last_error_time(self) -> float | None: ...
    @property
    def failing_since(self) -> float | None: ...
    @property
    def duration(self) -> float | None: ...

@final
class GitCacheStatus:
    """What the status shows of a remote's cache."""

    @property
    def folder(self) -> str: ...
    @property
    def health(self) -> GitHealth: ...
    @property
    def commit(self) -> str | None:
        """The commit of the first of the given refs that the cache has."""
    @property
    def cache_bytes(self) -> int: ...
    @property
    def refused(self) -> list[RefusedFields] | None:
        """See `GitRemote.refused_refs`."""

def git_cache_status(
    cache: str,
    role: str,
    identity: str,
    refs: list[str],
    ref_types: list[str],
    signers: Signers | None,
) -> GitCacheStatus:
    """Read the cache that a `GitRemote` with the same first three arguments would use.

    It takes no lock and creates no cache. It visits each file, to add up their sizes.
    """

@final
class GitSnapshot:
    """A folder that no update changes or removes while this object lives."""

    @property
    def path(self) -> str: ...
    def damage(self) -> str | None:
        """Return the first path that has been changed or removed since it was written, if any."""

@final
class GitSaltenv:
    """One saltenv of the file server. The first layer that has a path serves it."""

    def __new__(cls, name: str, layers: list[Layer]) -> GitSaltenv: ...
    def exists(self) -> bool: ...
    def too_shallow_caches(self) -> list[str]:
        """Return the folders of the shallow caches that may lack the commit of this name."""
    def find(self, path: str) -> tuple[str, int] | None:
        """Return ``<remote's folder>/blobs/<blob id>``, which holds the file, and its mode."""
    def lists(self) -> tuple[list[str], list[str], dict[str, str]]:
        """Return the files, the folders, and where each symlink points."""

@final
class FetchReason:
    """Why an update is made. ``src/git/fetch/policy.rs`` decides from it how long to wait."""

    #: The update interval has passed.
    SCHEDULED: ClassVar[FetchReason]
    #: Someone ran a command and waits for it.
    EXPLICIT: ClassVar[FetchReason]
    #: A reader refreshes the cache in passing.
    OPPORTUNISTIC: ClassVar[FetchReason]
    #: A reader has no usable cache.
    EMPTY_CACHE: ClassVar[FetchReason]
    #: A reader lacks a commit that may lie beyond the cache's depth.
    UNSHALLOW: ClassVar[FetchReason]

    @staticmethod
    def missing_ref(name: str, has_fallback: bool) -> FetchReason:
        """A reader lacks this ref. There is a fetch only if the remote has it."""
    @staticmethod
    def import_from(clone: str) -> FetchReason:
        """Stock's clone at this path is newer than the cache, and is fetched from instead."""
    @staticmethod
    def stock_clone(folder: str, depth: int) -> FetchReason:
        """Something needs stock's clone. The fetch goes there, and leaves the cache alone."""
    @property
    def is_import(self) -> bool: ...

@final
class GitReport:
    """How one update ended."""

    @property
    def index(self) -> int:
        """The update's index in the list of jobs."""
    @property
    def outcome(self) -> Literal["changed", "unchanged", "locked", "failed"]: ...
    @property
    def message(self) -> str:
        """Who holds the lock, or why the update failed."""
    @property
    def notices(self) -> list[str]: ...
    @property
    def refused_before(self) -> list[RefusedFields]: ...
    @property
    def refused(self) -> list[RefusedFields]: ...
    @property
    def started_failing(self) -> bool: ...
    @property
    def recovered_after(self) -> float | None:
        """For how many seconds the remote had been failing, if this update ended that."""
    @property
    def dead_holder(self) -> tuple[int | None, float] | None:
        """The pid of a dead process whose lock the update took over, and that lock's age."""

@final
class GitFetchPool:
    """Updates that run in parallel. They start and time out only during `advance`."""

    def __new__(
        cls, jobs: list[tuple[GitRemote, FetchReason, Announcer | None]], max_parallel: int
    ) -> GitFetchPool: ...
    def advance(self) -> list[GitReport] | None:
        """Wait for up to 50 ms, and return the updates that ended, or None once all have."""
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

    def reply(self, body: bytes, is_rendered_pillar: bool, has_failed: bool = False) -> None:
        """Reply to the last request. The broker caches a rendered pillar, and counts a failure."""

def encode_payload(value: object, use_bin_type: bool) -> Any:
    """Return what ``salt.payload.dumps`` would, or `NotImplemented`."""

def decode_payload(
    message: bytes, has_encoding: bool, raw: bool, limits: dict[str, int] | None
) -> Any:
    """Return what ``salt.payload.loads`` would under msgpack's `limits`, or `NotImplemented`."""

def is_complete_payload(message: bytes) -> bool:
    """Return whether `message` begins with one complete msgpack value."""
