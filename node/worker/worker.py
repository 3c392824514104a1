"""The worker's main loop: load the policy, check this machine's arithmetic, and answer leases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from ...swarm.identity import Identity
from ...swarm.wire import MIB
from ..errors import Banned, Float16Overflow, NodeError, TransientError
from ..inference.engine import Engine, TransformersEngine
from ..inference.mlx.config import should_use_mlx
from ..inference.mlx.engine import MlxEngine
from ..inference.selfcheck import EngineFault, NumericsCheck, candidate_dtypes
from ..inference.vllm.config import VllmConfig, should_use_vllm
from ..inference.vllm.engine import VllmEngine
from ..lifecycle import race, supervise
from ..peer.follower import LedgerFollower
from ..peer.node import Node
from ..peer.options import Options
from ..peer.weights import Weights
from ..policy.compute import Compute, device_name
from ..policy.loading import build_policy
from ..policy.memory_plan import MemoryPlan, default_plan
from ..policy.model import Policy
from ..policy.versions import Versions
from ..recipe import Numerics
from ..rollouts.verification import tolerance_of
from ..run.manifest import Probe
from ..run.protocol import Profile
from ..run.resources import LEDGER_DISK, format_size
from .generation import answer_leases
from .lease_client import LeaseClient

_PARALLEL_LEDGER_REQUESTS = 3
_LEDGER_SLACK = 128 * MIB
"""More than the manifest, the log and one page of commits can take."""


@dataclass(frozen=True)
class EngineConfig:
    """How a worker generates."""

    engine: Callable[[Policy], Engine] = TransformersEngine
    """Builds the engine for a policy."""
    checks_itself: bool = True
    """Whether to check this machine's arithmetic against the run's probe before taking a lease."""
    vllm_config: VllmConfig | None = None
    """With one, vLLM generates."""
    uses_mlx: bool = False
    may_fall_back: bool = False
    """Whether `engine` takes over if vLLM or MLX fails."""

    @classmethod
    def from_options(cls, options: Options, device: torch.device, home: Path) -> Self:
        """Choose the engine from the user's flags and the device."""
        gpus = options.tensor_parallel
        may_fall_back = options.engine == "auto" and gpus == 1
        if should_use_vllm(options.engine, device, gpus):
            vllm_config = VllmConfig(
                device, home / "vllm", gpus, options.caps.gpu_memory or options.caps.memory_share
            )
            return cls(vllm_config=vllm_config, may_fall_back=may_fall_back)
        return cls(uses_mlx=should_use_mlx(options.engine, device), may_fall_back=may_fall_back)

    @property
    def is_external(self) -> bool:
        """Whether vLLM or MLX generates. It takes the GPU, so the policy then stays on the CPU."""
        return self.uses_mlx or self.vllm_config is not None


@dataclass
class _SelfCheck:
    """This machine's measured errors, and what they were measured with."""

    arithmetic: NumericsCheck
    probe: Probe
    drift: float
    """The run's drift at the version on which they were measured."""
    is_outdated: bool
    """Whether they must be measured again, on the version that is held, before they are used."""


class Worker:
    """Generates rollouts for a run's trainers. It runs none of the run owner's code."""

    def __init__(
        self,
        node: Node,
        identity: Identity,
        compute: Compute,
        config: EngineConfig,
        options: Options = Options(),  # noqa: B008 (frozen)
        plan: MemoryPlan | None = None,
    ) -> None:
        self._node = node
        self._run = node.run
        self._activity = node.activity
        self._compute = compute
        self._config = config
        self._plan = plan or default_plan(compute.device)
        self._options = options
        self._device_name = device_name(compute.device)
        self._numerics: Numerics = node.run.state.recipe.verification.numerics
        """The run's numerics when the engine was built."""
        self._has_overflowed = False
        """Whether float16 has overflowed under those numerics."""
        self._leases = LeaseClient(
            node, identity, lambda job: self._policy.can_run(job), self._publish_profile
        )
        self._policy: Policy
        self._weights: Weights | None = None
        self._versions: Versions | None = None
        self._self_check: _SelfCheck | None = None

    async def run(self) -> None:
        """Work for the run, and return when it has ended."""
        node = self._node
        self._publish_profile()
        await node.serve()
        await self._build_policy(on_cpu=self._config.is_external)
        follower = LedgerFollower(node, lambda: require_can_work(node))
        trainer = await supervise(
            follower.until_ended(),
            follower.run(_PARALLEL_LEDGER_REQUESTS),
            self._leases.run(),
            self._work_with_best_engine(),
        )
        if self._weights is not None:
            await self._weights.fetch_last_patches()
        await node.ledger_sync.acknowledge_end(trainer)

    @property
    def _dtypes(self) -> list[torch.dtype]:
        """The types that it may compute in, the fastest first."""
        if self._has_overflowed:
            return [torch.float32]
        return candidate_dtypes(self._numerics, self._compute.device)

    @property
    def _loading_dtype(self) -> torch.dtype:
        """The policy's type until the self-check. In float16, every patch would cost two conversions."""
        fastest = self._dtypes[0]
        return torch.float32 if fastest == torch.float16 else fastest

    @property
    def _has_old_numerics(self) -> bool:
        return self._numerics != self._run.state.recipe.verification.numerics

    async def _build_policy(self, *, on_cpu: bool) -> None:
        device = torch.device("cpu") if on_cpu else self._compute.device
        is_compact = on_cpu or self._dtypes[0] != torch.float32
        plan = replace(self._plan, compact=True) if is_compact else self._plan
        self._policy = await self._compute(
            build_policy, self._run.manifest.model, device, self._loading_dtype, plan
        )

    async def _work_with_best_engine(self) -> None:
        """Work with vLLM or MLX if it is configured, and with the other engine otherwise or if it fails."""
        if self._config.is_external:
            await self._work_until_external_engine_fails()
            await self._build_policy(on_cpu=False)
        await self._work_across_precisions(lambda: self._config.engine(self._policy))

    async def _work_until_external_engine_fails(self) -> None:
        vllm_config = self._config.vllm_config
        self._activity.note(
            "vLLM generates. It may take minutes to start." if vllm_config else "MLX generates."
        )

        def new_engine() -> Engine:
            if vllm_config is None:
                return MlxEngine(self._policy)
            return VllmEngine(self._policy, vllm_config, self._dtypes[0])

        try:
            await self._work_across_precisions(new_engine)
        except EngineFault as fault:
            # After an overflow, starting this worker again would only repeat it.
            must_fall_back = self._has_overflowed and self._options.tensor_parallel == 1
            if not (self._config.may_fall_back or must_fall_back):
                raise TransientError(f"{fault} The log says more. Try --engine transformers.") from None
            self._activity.warn(f"{fault} The transformers engine takes over.")

    async def _work_across_precisions(self, new_engine: Callable[[], Engine]) -> None:
        """Work until cancelled, with a new engine whenever the numerics are amended or float16 overflows."""
        committed = self._node.ledger_sync.committed
        while True:
            if self._has_old_numerics:
                self._adopt_numerics()
            await self._compute(self._policy.cast, self._loading_dtype)
            engine = new_engine()
            # vLLM keeps the type that it starts with.
            dtypes = self._dtypes[:1] if isinstance(engine, VllmEngine) else self._dtypes
            try:
                await race(
                    self._work_across_recoveries(engine, dtypes),
                    committed.until(lambda: self._has_old_numerics),
                )
            except Float16Overflow:
                self._has_overflowed = True
                self._activity.warn(
                    "The model overflows float16, so this machine goes on in float32, which is slower. "
                    'Nothing counts against it. The owner can set verification.numerics to "bf16".'
                )
            except EngineFault:
                if not self._has_old_numerics:  # Otherwise it may only have missed the new tolerances.
                    await self._compute(engine.close)
                    raise
            await self._compute(engine.close)

    def _adopt_numerics(self) -> None:
        self._numerics = self._run.state.recipe.verification.numerics
        self._has_overflowed = False
        self._leases.switch_numerics(self._numerics)
        self._activity.note(f"The run's numerics are now {self._numerics}.")

    async def _work_across_recoveries(self, engine: Engine, dtypes: Sequence[torch.dtype]) -> None:
        """Work until cancelled, starting afresh whenever the owner's recovery abandons our weights."""
        while True:
            await self._node.ledger_sync.until_rewound(self._load_and_work(engine, dtypes))

    async def _load_and_work(self, engine: Engine, dtypes: Sequence[torch.dtype]) -> None:
        """Load and check everything before the first lease, so that no slot waits for us or is spoiled."""
        ledger = self._node.ledger_sync
        self._self_check = None
        self._versions = versions = Versions(self._policy, self._run)
        self._publish_profile()  # Any version that it named is no longer held.
        self._weights = weights = Weights(
            self._node,
            versions,
            self._compute,
            self._options.caps.disk,
            on_new_version=lambda: self._refresh(engine),
            before_use=lambda: self._choose_dtype(versions),
        )
        await ledger.committed.until(lambda: ledger.is_synced)
        probe = await weights.load()
        if self._config.checks_itself:
            self._activity.doing("checking this machine's arithmetic")
            arithmetic = await self._compute(NumericsCheck.measure, self._policy, engine, probe, dtypes)
            drift = self._run.ledger.commit_of(versions.held).drift if versions.held else 1.0
            # Amended numerics were calibrated on a later version than the probe's, which may also be short.
            is_amended = self._numerics != self._run.manifest.recipe.verification.numerics
            self._self_check = _SelfCheck(arithmetic, probe, drift, is_outdated=is_amended)
        await weights.catch_up()
        self._activity.note("The model is loaded.")
        for slow_path in await self._compute(engine.slow_paths):
            self._activity.note(slow_path)

        def rows_at_once() -> int:
            return engine.rows_at_once(self._run.state.recipe.sampling.max_tokens)

        await supervise(
            answer_leases(self._leases, weights, engine, self._compute, self._activity, rows_at_once),
            weights.prefetch(),
        )

    def _refresh(self, engine: Engine) -> None:
        """Pass a new version on to the engine and the profile. Runs on the model thread."""
        self._publish_profile()
        if isinstance(engine, VllmEngine | MlxEngine):
            engine.refresh(tolerance_of(self._run.state.verification))

    def _choose_dtype(self, versions: Versions) -> None:
        """Compute in the fastest type that meets the tolerances. Runs on the model thread.

        After one of our proofs has been rejected, the weights and the arithmetic are checked again first.
        """
        check = self._self_check
        if check is None:
            return
        if versions.held is not None and self._leases.take_rejection():
            self._activity.doing("checking this machine again, since some of our groups were not accepted")
            versions.checkout_verified(versions.held)
            check.is_outdated = True
        if check.is_outdated:
            check.arithmetic.measure_again(check.probe)
            check.drift = self._run.state.drift
            check.is_outdated = False
        # If the drift has narrowed since our measurement, our own errors have most likely shrunk with it.
        verification = self._run.state.recipe.verification.widened(max(self._run.state.drift, check.drift))
        check.arithmetic.select_dtype(tolerance_of(verification), self._activity.warn)

    def _publish_profile(self) -> Profile:
        verified = self._versions.last_verified if self._versions else None
        profile = Profile.own(self._options.name, self._device_name, verified)
        self._node.publish_profile(profile)
        return profile


def require_can_work(node: Node) -> None:
    """Raise if the ledger leaves a worker no way to go on: it is banned, or the ledger is too large."""
    run = node.run
    if node.ledger_sync.is_synced and node.id in run.state.banned:
        raise Banned(node.id, run.state.banned[node.id])
    files = [run.ledger.path] if node.folder is None else [run.ledger.path, node.folder.metrics]
    if sum(path.stat().st_size for path in files) > LEDGER_DISK - _LEDGER_SLACK:
        raise NodeError(
            f"The run's ledger has outgrown the {format_size(LEDGER_DISK)} that a worker gives it."
        )
