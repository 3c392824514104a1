"""The reference policy, version 0, for a loss that compares the policy with it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..inference.packing import Packer
from ..policy.loading import build_policy
from ..policy.versions import Versions
from ..run.folder import Run


class Reference:
    """The source of passes over version 0.

    With LoRA that is the policy itself, with its adapter switched off or set to the initial one. Otherwise it
    is a second model, which is built when it is first needed.
    """

    def __init__(self, run: Run, packer: Packer) -> None:
        self._run = run
        self._packer = packer
        self._base_packer: Packer | None = None

    @contextmanager
    def packer(self) -> Iterator[Packer]:
        """Give a packer that computes as version 0. Leave the block before any training pass."""
        adapter = self._run.manifest.model.adapter
        if adapter is None or adapter.init is None:
            with self._base_model() as packer:
                yield packer
            return
        policy = self._packer.policy
        trained_adapter = list(policy.serialize())
        try:
            policy.load(self._run.shards.stream(adapter.start))
            yield self._packer
        finally:
            policy.load(trained_adapter)

    def release(self) -> None:
        """Free the second model, if there is one."""
        self._base_packer = None

    @contextmanager
    def _base_model(self) -> Iterator[Packer]:
        policy = self._packer.policy
        if policy.has_adapter:
            with policy.without_adapter():
                yield self._packer
            return
        if self._base_packer is None:
            base = build_policy(self._run.manifest.model, policy.device, policy.model.dtype, policy.plan)
            self._base_packer = Packer(Versions(base, self._run).checkout_verified(0))
        yield self._base_packer
