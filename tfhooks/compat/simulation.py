"""The patches behind the simulated TPU.

They give TPUEstimator a TPU to find, with no cloud to ask and nothing left running, and change
where a session runs and which graph it executes.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from typing import Any, Callable, ContextManager, Iterator

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto
from tensorflow.python.client.session import BaseSession, _DeviceAttributes
from tensorflow.python.distribute.cluster_resolver import tpu_cluster_resolver
from tensorflow.python.ops import gen_tpu_ops
from tensorflow.python.tpu import tpu_system_metadata
from tensorflow_estimator.python.estimator.tpu import error_handling, tpu_context, tpu_estimator

from tfhooks.compat.graphs import fold
from tfhooks.compat.session import IdleHook
from tfhooks.core.locks import Lock
from tfhooks.core.patching import patched

# After the input or the host_call fails, hooks get this long to collect what the cores sent.
_GRACE_SECS = 0.5
_CLOSE_SECS = 10.0
_CORES_PER_HOST = 8


def tpu_system(cores: int, hosts: int) -> ContextManager[None]:
    """A context in which TensorFlow finds a TPU of this size, which is never preempted."""
    context_class = tpu_context._InternalTPUContext
    real_job = context_class.master_job.fget

    def query(master: str, cluster_def: Any = None, query_topology: bool = False) -> Any:
        tasks = max((len(job.tasks) for job in getattr(cluster_def, "job", ())), default=1)
        if tasks > 1 and tasks != hosts:
            raise ValueError(
                f"The simulated TPU has hosts={hosts}, and the job names {tasks} workers. Give "
                "TPUClusterResolver an address for each host, with commas between them."
            )
        return _metadata(cores, hosts, tpu_system_metadata.master_job(master, cluster_def))

    def query_afresh(context: Any) -> Any:  # Not cached: the next TPU may have other cores.
        if context._embedding_config_spec:
            raise NotImplementedError(
                "simulate_tpu cannot simulate TPU embeddings. Leave out embedding_config_spec, "
                "and look embeddings up in an ordinary variable."
            )
        config = context.config
        if (config.tpu_config.num_cores_per_replica or 1) > 1:
            raise NotImplementedError(
                "simulate_tpu cannot simulate spatial partitioning, or other model parallelism "
                "within a replica. Leave out input_partition_dims, and set num_cores_per_replica "
                "to 1 or None."
            )
        cluster_def = getattr(config.session_config, "cluster_def", None)
        return query(context._get_master_address(), cluster_def)

    # Without a job name, TPUEstimator would put the ops of every host on task 0.
    def master_job(context: Any) -> str | None:
        return real_job(context) or ("localhost" if hosts > 1 else None)

    return patched(
        (tpu_system_metadata, "_query_tpu_system_metadata", query),
        (context_class, "_get_tpu_system_metadata", query_afresh),
        (context_class, "master_job", property(master_job)),
        (tpu_estimator, "_check_add_preemption_hook", lambda cluster: False),
        # The real hook never closes its session, which can hang TensorFlow 1.15.
        (tpu_estimator.session_support, "GracefulShutdownHook", lambda **_: IdleHook()),
    )


def usual_tpu(cores: int) -> ContextManager[None]:
    """As `tpu_system`, with the 8 cores that each host of a v2, v3 or v4 pod has."""
    return tpu_system(cores, 1 if cores % _CORES_PER_HOST else cores // _CORES_PER_HOST)


def _metadata(cores: int, hosts: int, job: str | None) -> Any:
    own = cores // hosts
    kinds = [("CPU", 0), *(("TPU", core) for core in range(own)), ("TPU_SYSTEM", 0)]
    devices = tuple(
        _DeviceAttributes(
            f"/job:{job or 'localhost'}/replica:0/task:{task}/device:{kind}:{i}", kind, 0, 0
        )
        for task in range(hosts)
        for kind, i in kinds
    )
    metadata = getattr(tpu_system_metadata, "TPUSystemMetadata", None)
    return (metadata or tpu_system_metadata._TPUSystemMetadata)(
        cores, hosts, own, _topology(cores, hosts), devices
    )


def _topology(cores: int, hosts: int) -> bytes:
    """A topology like that of a v2 or v3: chips of two cores, in a nearly square grid."""
    on_a_chip = 1 if cores // hosts % 2 else 2
    chips = cores // on_a_chip
    width = max(n for n in range(1, chips + 1) if not chips % n and n * n <= chips)
    depth = [] if tf.__version__.startswith(("1.", "2.0.", "2.1.")) else [1]
    shape = [width, chips // width, *depth, on_a_chip]
    return TopologyProto(
        mesh_shape=shape,
        num_tasks=hosts,
        num_tpu_devices_per_task=cores // hosts,
        device_coordinates=[n for place in itertools.product(*map(range, shape)) for n in place],
    ).SerializeToString()


def resolvers_offline(cores: int, redirect: Callable[[str], str]) -> ContextManager[None]:
    """A `TPUClusterResolver` resolves its TPU to `redirect(name)`, where "" is this process."""
    resolver_class = tpu_cluster_resolver.TPUClusterResolver
    real_init = resolver_class.__init__

    def init(
        resolver: Any,
        tpu: Any = None,
        zone: Any = None,
        project: Any = None,
        job_name: str = "worker",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        name = ",".join(map(tf.compat.as_str, tf.nest.flatten(tpu or "")))
        real_init(resolver, redirect(name) or "local", job_name=job_name)

    def workers(resolver: Any) -> list[str]:
        addresses = tf.compat.as_str(resolver._tpu).replace("grpc://", "").split(",")
        return [address for address in addresses if redirect(f"grpc://{address}")]

    def master(resolver: Any, *args: Any, **kwargs: Any) -> str:
        return "".join(f"grpc://{address}" for address in workers(resolver)[:1])

    def cluster_spec(resolver: Any) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec(
            {resolver.task_type: workers(resolver)} if workers(resolver) else {}
        )

    return patched(
        (resolver_class, "__init__", init),
        (resolver_class, "master", master),
        (resolver_class, "cluster_spec", cluster_spec),
        (resolver_class, "num_accelerators", lambda *args, **kwargs: {"TPU": cores}),
        (tpu_cluster_resolver, "is_running_in_gce", lambda: False),
    )


def constant_replica_groups() -> ContextManager[None]:
    """Each collective op gets its groups or pairs from a constant in its own graph or function.

    The gradient of a function or a conditional would otherwise get them as an argument.
    """

    def with_a_constant(real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(input: Any, *args: Any, **kwargs: Any) -> Any:
            if not args:
                return real(input, **kwargs)
            cores, args, known = args[0], args[1:], None
            if isinstance(cores, tf.Tensor):
                known = tf.get_static_value(cores)
                known = fold(cores) if known is None else known
            return real(input, cores if known is None else known, *args, **kwargs)

        return collective

    names = ["all_to_all", "collective_permute", "cross_replica_sum"]
    return patched(*((gen_tpu_ops, n, with_a_constant(getattr(gen_tpu_ops, n))) for n in names))


@contextlib.contextmanager
def feed_threads_ended() -> Iterator[None]:
    """The infeed and outfeed threads end with their session, and it ends soon if they fail.

    Left alone, they wait for ever after an error, holding the session, and what they raise on
    finding it closed can hide the error that closed it.
    """
    feeds: dict[tf.Session, list[Any]] = {}
    real_start = tpu_estimator._OpQueueContext.__init__
    real_record_error = error_handling.ErrorRendezvous.record_error
    real_close = BaseSession.close

    def start(feed: Any, name: str, target: Any, args: tuple[tf.Session]) -> None:
        real_start(feed, name, target, args)
        feeds.setdefault(args[0], []).append(feed)

    def record_error(rendezvous: Any, source: str, exc_info: Any, session: Any = None) -> None:
        if session is not None and session._closed:
            return
        real_record_error(rendezvous, source, exc_info)
        if session is not None:
            threading.Timer(_GRACE_SECS, session.close).start()

    def close(session: tf.Session) -> None:
        own_feeds = feeds.pop(session, None)
        if own_feeds is None:
            real_close(session)
            return
        # TensorFlow 1.15 can miss a cancellation while it fetches a batch, and then never closes.
        closer = threading.Thread(target=close_with, args=(session, own_feeds), daemon=True)
        closer.start()
        closer.join(_CLOSE_SECS)

    def close_with(session: tf.Session, own_feeds: list[Any]) -> None:
        with contextlib.suppress(tf.errors.OpError):  # The session's worker may be gone.
            real_close(session)
        for feed in own_feeds:
            feed.stop()
            feed._thread.join()

    with patched(
        (tpu_estimator._OpQueueContext, "__init__", start),
        (error_handling.ErrorRendezvous, "record_error", record_error),
        (BaseSession, "close", close),
    ):
        try:
            yield
        finally:
            # A predict() that was not read to its end leaves its session open.
            for session in list(feeds):
                time.sleep(_GRACE_SECS)  # Once the infeed is full, it stops fetching batches.
                session.close()


def sessions_redirected(redirect: Callable[[str], str]) -> ContextManager[None]:
    """New sessions connect to `redirect(target)`, where "" is this process."""
    real_init = BaseSession.__init__

    def init(
        session: tf.Session,
        target: str | bytes | None = "",
        graph: tf.Graph | None = None,
        config: tf.ConfigProto | None = None,
    ) -> None:
        if isinstance(target, (str, bytes)):
            target = redirect(tf.compat.as_str(target))
        real_init(session, target, graph, config)

    return patched((BaseSession, "__init__", init))


def sessions_replaced(
    needs_stand_in: Callable[[tf.Graph], bool], open_stand_in: Callable[[tf.Session], tf.Session]
) -> ContextManager[None]:
    """At its first run, a session with a TPU graph takes over the runtime of a stand-in session.

    The runtime finds feeds and fetches by name, so every way to run, and closing, then reach the
    stand-in's graph, while `session.graph` and Python's checks of fetches stay as they were.
    """
    real_extend = BaseSession._extend_graph
    versions: weakref.WeakKeyDictionary[tf.Session, int] = weakref.WeakKeyDictionary()
    lock = Lock()

    def extend(session: tf.Session) -> None:
        with lock:
            version = session.graph.version
            if versions.get(session) != version and needs_stand_in(session.graph):
                if session in versions:
                    raise NotImplementedError(
                        "simulate_tpu cannot add ops to a TPU graph after its session's first "
                        "run. Build the whole graph first; in a hook, do so in begin()."
                    )
                with open_stand_in(session) as stand_in:
                    session._session, stand_in._session = stand_in._session, session._session
            versions[session] = version
        real_extend(session)

    return patched((BaseSession, "_extend_graph", extend))
