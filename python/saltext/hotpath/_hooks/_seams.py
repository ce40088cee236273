"""The seam table: each place where we patch Salt, and the Salt code that the patch depends on.

Names are separated by white space. ``Class.*`` matches a class and all of its members, including
new ones, and ``*`` matches a whole module. A name may be missing from some releases of Salt.

After a change to the names here, run ``make audit-salt SALT=reviewed``.
"""

from __future__ import annotations

from collections.abc import Mapping

from saltext.hotpath._core.parts import MONITORING

#: Names, by the module that defines them.
Names = Mapping[str, str]


class Seam:
    """One Salt module that one hook patches for one part."""

    def __init__(
        self,
        part: str,
        salt_module: str,
        hook: str | None,
        *,
        wraps: str = "",
        replaces: Names | None = None,
        replaces_checks: Names | None = None,
        relies_on: Names | None = None,
        on_minions: bool = True,
    ) -> None:
        self.part = part
        self.salt_module = salt_module
        #: The module of `_hooks` that patches `salt_module`. None if other code installs the hook.
        self.hook = hook
        #: Functions of `salt_module` that still run, so the hook checks only their parameters.
        self.wraps = wraps
        #: Code that does not run while the part is on, so a fix in it would have no effect.
        self.replaces = replaces or {}
        #: Replaced code that validates input from a minion or from the network.
        self.replaces_checks = replaces_checks or {}
        #: Code that still runs, and whose inner workings we depend on.
        self.relies_on = relies_on or {}
        #: False if only a master's processes run the patched code, though a minion imports it.
        self.on_minions = on_minions

    def fingerprinted(self) -> tuple[Names, ...]:
        """Return the names whose code must be that of a reviewed release."""
        return self.replaces, self.replaces_checks, self.relies_on


_PILLAR_FILE_LIST = {"salt.fileclient": "PillarClient.file_list"}

SEAMS: tuple[Seam, ...] = (
    Seam(
        "request_broker",
        "salt.transport.zeromq",
        "broker_server",
        replaces={
            "salt.transport.zeromq": """
                RequestServer.zmq_device RequestServer.zmq_device_pooled RequestServer.post_fork
                RequestServer.request_handler RequestServer.get_worker_uri
                _set_zmq_heartbeat _DEFAULT_ZMQ_HEARTBEAT_IVL _DEFAULT_ZMQ_HEARTBEAT_TIMEOUT
            """,
            "salt.master": "RequestRouter.* RoutingSessionKeys.*",
        },
        relies_on={
            "salt.transport.zeromq": "RequestServer.*",
            "salt.channel.server": """
                ReqServerChannel.handle_message ReqServerChannel._decode_payload
                ReqServerChannel.session_key ReqServerChannel.aes_key ReqServerChannel._update_aes
                ReqServerChannel.validate_token ReqServerChannel.post_fork _get_crypticle
            """,
            "salt.crypt": """
                Crypticle.__init__ Crypticle.decrypt Crypticle.loads Crypticle.dumps
                Crypticle.PICKLE_PAD Crypticle.derive_session_key
                Crypticle.encrypt Crypticle.extract_keys Crypticle.AES_BLOCK_SIZE Crypticle.SIG_SIZE
                Crypticle._encrypt_gcm Crypticle._decrypt_gcm Crypticle._extract_keys_gcm
                Crypticle._GCM_NONCE_LEN
            """,
            "salt.master": "AESFuncs.expose_methods ClearFuncs.expose_methods",
        },
        on_minions=False,
    ),
    Seam(
        "request_broker",
        "salt.channel.server",
        "broker_pillar_reply",
        wraps="ReqServerChannel._encrypt_private",
        relies_on={"salt.channel.server": "ReqServerChannel._encrypt_private"},
        on_minions=False,
    ),
    Seam(
        "codec",
        "salt.payload",
        "codec_payload",
        replaces={
            "salt.payload": "dumps",
            "salt.utils.msgpack": "dumps packb _sanitize_msgpack_kwargs",
        },
        replaces_checks={
            "salt.payload": "loads _DEFAULT_MAX_PAYLOAD_SIZE _DEFAULT_MSGPACK_UNPACK_LIMITS",
            "salt.utils.msgpack": "loads unpackb _sanitize_msgpack_unpack_kwargs",
            "salt.transport.frame": """
                decode_embedded_strs _decode_embedded_list _decode_embedded_dict
            """,
        },
    ),
    Seam("codec", "salt.loader.lazy", "codec", wraps="LazyLoader.__init__"),
    Seam(
        "beacons",
        "salt.beacons",
        "beacon_ticks",
        wraps="Beacon.process Beacon.close_beacons",
        relies_on={
            "salt.beacons": "Beacon.process Beacon._process_interval Beacon.close_beacons",
            "salt.beacons.log_beacon": "beacon",
        },
    ),
    Seam(
        "beacons",
        "salt.beacons",
        "beacon_jobs",
        wraps="""
            Beacon.add_beacon Beacon.modify_beacon Beacon.delete_beacon Beacon.reset
            Beacon.enable_beacons Beacon.disable_beacons Beacon.enable_beacon Beacon.disable_beacon
            Beacon._get_beacons
        """,
    ),
    Seam(
        "beacons",
        "salt.loader",
        "beacon_names",
        wraps="LazyLoader.__init__",
        replaces={"salt.beacons.inotify": "*", "salt.beacons.service": "*"},
    ),
    Seam(
        "beacons",
        "salt.minion",
        "beacon_minion",
        wraps="Minion.setup_beacons MinionBase.process_beacons MinionManager.tune_in",
        relies_on={
            "salt.minion": "Minion.setup_beacons Minion.beacons_refresh MinionBase.process_beacons"
        },
    ),
    Seam(
        "git_locks",
        "salt.utils.gitfs",
        "git_locks",
        wraps="""
            GitProvider.gen_lock GitProvider.lock GitBase.clear_lock
            GitPython.checkout Pygit2.checkout GitCLI.checkout GitCLI._run_git
        """,
        replaces={
            "salt.utils.gitfs": """
                GitProvider._lock GitProvider.__lock GitProvider.clear_lock gitfs_finalize_cleanup
            """
        },
        relies_on={
            "salt.utils.gitfs": """
                GitProvider._get_lock_file GitProvider._clear_lock GitProvider.gen_lock
                GitProvider.lock GitProvider.fetch GitProvider.get_checkout_target
                GitProvider.get_cache_hash GitBase.do_checkout
                GitPython.checkout Pygit2.checkout GitCLI.checkout GitCLI._run_git
                GitProvider.get_salt_working_dir GitProvider.check_root
            """
        },
    ),
    Seam(
        "git_provider",
        "salt.utils.gitfs",
        "git_provider",
        wraps="GitBase.init_remotes GitBase.verify_provider",
        replaces={
            "salt.utils.gitfs": """
                GitBase.* GitFS.* GitPillar.* WinRepo.* GitProvider.* GitPython.* Pygit2.* GitCLI.*
                enforce_types AUTH_PARAMS PER_SALTENV_PARAMS PER_REMOTE_ONLY SYMLINK_RECURSE_DEPTH
                GITFS_PER_REMOTE_OVERRIDES GITFS_PER_REMOTE_ONLY
                PILLAR_PER_REMOTE_OVERRIDES PILLAR_PER_REMOTE_ONLY
                WINREPO_PER_REMOTE_OVERRIDES WINREPO_PER_REMOTE_ONLY
            """
        },
        replaces_checks={
            # The remotes are a minion's input too, if git is one of the on_demand_ext_pillar.
            "salt.utils.gitfs": """
                GitFS.find_file GitFS.serve_file GitFS.file_hash GitFS.envs
                GitFS._file_lists GitFS.file_list GitFS.dir_list GitFS.symlink_list
                GitProvider.env_is_exposed GitProvider.get_tree GitCLI._resolve_ref
                GitPython.find_file Pygit2.find_file GitCLI.find_file
                GitBase.init_remotes GitBase.validate_remote GitBase.remote_to_url
                GitBase.split_name split_name
            """,
            "salt.utils.verify": "clean_join clean_path url URLValidator.* SCHEMES",
        },
        relies_on={
            "salt.fileserver.gitfs": "*",
            "salt.pillar.git_pillar": "ext_pillar PER_REMOTE_OVERRIDES PER_REMOTE_ONLY",
        },
    ),
    Seam(
        "git_provider",
        "salt.pillar",
        "git_pillar_errors",
        wraps="Pillar.ext_pillar Pillar.compile_pillar",
    ),
    Seam(
        "git_provider",
        "salt.master",
        "git_updaters",
        wraps="FileserverUpdate.run",
        replaces={"salt.master": "FileserverUpdate.update Maintenance.handle_git_pillar"},
        relies_on={
            "salt.master": "FileserverUpdate.run FileserverUpdate._do_update Maintenance.run"
        },
        on_minions=False,
    ),
    Seam(
        "git_provider",
        "salt.fileserver",
        "git_file_client",
        wraps="FSChan.__init__",
        relies_on={"salt.fileserver": "FSChan.__init__"},
    ),
    Seam("git_provider", "salt.minion", "git_grains_sync", wraps="_sync_grains"),
    Seam(
        "git_provider",
        "salt.loader.lazy",
        "git_runners",
        wraps="LazyLoader._process_virtual",
        replaces={"salt.runners.winrepo": "_legacy_git"},
        relies_on={
            "salt.runners.git_pillar": "update",
            "salt.runners.winrepo": "update_git_repos PER_REMOTE_OVERRIDES",
        },
    ),
    Seam(
        "git_provider",
        "salt.state",
        "git_commit_saltenv",
        wraps="LazyAvailStates.__contains__",
        relies_on={"salt.state": "LazyAvailStates.__init__ LazyAvailStates.__getitem__"},
    ),
    Seam(
        "request_client",
        "salt.transport",
        "request_client",
        replaces={"salt.transport.base": "request_client"},
        relies_on={"salt.transport.base": "RequestClient.*"},
    ),
    Seam(
        "request_client",
        "salt.transport.zeromq",
        "request_client_zeromq",
        wraps="PublishClient.on_recv",
        replaces={
            "salt.transport.zeromq": "RequestClient.* AsyncReqMessageClient.* _set_tcp_keepalive"
        },
        relies_on={"salt.transport.zeromq": "_get_master_uri PublishClient.close"},
    ),
    Seam(
        "request_client",
        "salt.crypt",
        "request_client_sign_in",
        wraps="AsyncAuth.authenticate",
        relies_on={"salt.crypt": "AsyncAuth._authenticate"},
    ),
    Seam(
        "request_client",
        "salt.channel.client",
        "request_client_backoff",
        wraps="AsyncPubChannel.connect",
    ),
    Seam(
        "request_client",
        "salt.minion",
        "request_client_backoff",
        wraps="Minion.eval_master Minion.connect_master",
    ),
    Seam(
        "pillar",
        "salt.pillar",
        "pillar_timing",
        wraps="""
            Pillar.compile_pillar Pillar._external_pillar_data Pillar.decrypt_pillar
            compile_template
        """,
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.pillar",
        "pillar_compile",
        wraps="Pillar.__init__ Pillar.compile_pillar",
        on_minions=False,
    ),
    # `pillar_compile` applies the next hooks at the first compile. On 3008 it also adds
    # ``OptsDict.__bool__``, which has no row because older Salts lack its module.
    Seam(
        "pillar",
        "salt.pillar",
        None,
        wraps="Pillar.render_pillar Pillar.render_pstate Pillar.top_matches",
        relies_on={"salt.pillar": "Pillar.render_pillar"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.loader",
        None,
        wraps="matchers",
        relies_on={"salt.matchers.confirm_top": "*", "salt.matchers.compound_match": "*"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.fileserver",
        None,
        wraps="FSChan.__init__ FSChan.__getattr__ FSChan.close",
        relies_on={"salt.fileserver": "FSChan.__init__"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.utils.dictupdate",
        None,
        relies_on={"salt.utils.dictupdate": "merge merge_recurse update"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.loader.lazy",
        None,
        wraps="LazyLoader._refresh_file_mapping",
        relies_on={"salt.loader.lazy": "LazyLoader._refresh_file_mapping"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.utils.entrypoints",
        None,
        wraps="iter_entry_points",
        relies_on={"salt.utils.entrypoints": "iter_entry_points"},
        on_minions=False,
    ),
    Seam(
        "pillar",
        "salt.utils.jinja",
        None,
        wraps="SerializerExtension.__init__",
        relies_on={"salt.utils.jinja": "SerializerExtension.*"},
        on_minions=False,
    ),
    # One hook serves both parts.
    Seam("pillar", "salt.fileclient", None, replaces=_PILLAR_FILE_LIST, on_minions=False),
    Seam("git_provider", "salt.fileclient", "pillar_file_list", replaces=_PILLAR_FILE_LIST),
    Seam(
        "request_client",
        "salt.crypt",
        "request_client_key",
        wraps="AsyncAuth.get_keys",
        replaces={"salt.crypt": "PrivateKey.__init__"},
    ),
    Seam("events", "salt.master", "events_master", wraps="Master.start", on_minions=False),
    Seam(
        "events",
        "salt.utils.event",
        "events_bus",
        wraps="SaltEvent.connect_pull SaltEvent.connect_pub",
        replaces={
            "salt.transport.tcp": """
                PublishServer.publish _TCPPubServerPublisher.send
                PublishClient.recv PublishClient._read_into_unpacker
            """,
            "salt.transport.ipc": "IPCMessageClient.send",
        },
        relies_on={
            "salt.utils.event": """
                SaltEvent.connect_pull SaltEvent.close_pull
                SaltEvent.fire_event SaltEvent.fire_event_async
            """,
        },
        on_minions=False,
    ),
    Seam(
        "events",
        "salt.daemons.masterapi",
        "events_batches",
        wraps="RemoteFuncs._minion_event",
        relies_on={"salt.daemons.masterapi": "RemoteFuncs._minion_event"},
        on_minions=False,
    ),
    Seam(
        "events",
        "salt.utils.event",
        "events_publisher",
        wraps="EventPublisher.handle_publish",
        on_minions=False,
    ),
    Seam(
        "events",
        "salt.channel.server",
        "events_publisher",
        replaces={"salt.channel.server": "MasterPubServerChannel.publish_payload"},
        relies_on={
            "salt.transport.tcp": "PublishServer.publish_payload PubServer.publish_payload",
        },
        on_minions=False,
    ),
    Seam(
        "events",
        "salt.utils.job",
        "events_job_cache",
        wraps="store_job",
        replaces={"salt.returners.local_cache": "get_load prep_jid"},
        relies_on={
            "salt.utils.job": "store_job _store_job",
            "salt.returners.local_cache": "clean_old_jobs _job_dir LOAD_P",
        },
        on_minions=False,
    ),
    # The package installs `loader_files` itself, since a damaged install needs it too.
    Seam(MONITORING, "salt.loader.lazy", None, wraps="LazyLoader._refresh_file_mapping"),
    Seam(MONITORING, "salt.master", "monitoring_daemons", wraps="Master.start"),
    Seam(
        MONITORING,
        "salt.minion",
        "monitoring_daemons",
        wraps="MinionManager.tune_in SyndicManager.tune_in",
    ),
    Seam(MONITORING, "salt.minion", "monitoring_beacon_config", wraps="Minion.manage_beacons"),
    Seam(MONITORING, "salt.output", "monitoring_output", wraps="try_printout", on_minions=False),
    Seam(MONITORING, "salt.engines", "monitoring_alerts", wraps="start_engines", on_minions=False),
    Seam(
        MONITORING,
        "salt.utils.reactor",
        "monitoring_reactor",
        wraps="ReactWrap.__init__",
        on_minions=False,
    ),
    Seam(
        MONITORING,
        "salt.utils.gitfs",
        "monitoring_git_fetches",
        wraps="GitPython._fetch Pygit2._fetch GitCLI._fetch",
    ),
)

_is_minion = False


def skip_master_seams() -> None:
    global _is_minion
    _is_minion = True


def is_used(seam: Seam) -> bool:
    return seam.on_minions or not _is_minion


def of(part: str) -> list[Seam]:
    """Return the seams of `part` that this program uses."""
    return [seam for seam in SEAMS if seam.part == part and is_used(seam)]
