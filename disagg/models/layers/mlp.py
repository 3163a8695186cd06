"""Feed-forward layers: a gated MLP, or a mixture of them beside a shared one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from disagg.distributed.dispatch import AllGatherDispatcher, Dispatcher, Routed
from disagg.distributed.tensor_parallel import Share
from disagg.models.fields import Fields
from disagg.models.layers.experts import Experts
from disagg.models.layers.linear import Bound, Projection
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.streams import concurrently
from disagg.models.quantization.matrices import can_merge, merged
from disagg.models.scope import Scope
from disagg.models.step import join_phases
from disagg_kernels.gemv import Matrix, gemv_mlp, most_tokens
from disagg_kernels.moe import Limit, Routing, moe_route, swiglu
from disagg_kernels.quantized import quantised_mlp, rounding
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import Activations, plain

# All data-parallel groups' tokens reach the experts, whose scratch memory grows with them.
SLAB_TOKENS = 16384


class Mlp:
    """A gated MLP. If a GEMV can run it, its `matrices` are gate_up and down."""

    def __init__(
        self, scope: Scope, hidden: int, width: int, limit: Limit = None, bias: bool = False
    ) -> None:
        share, self.limit = scope.ranks.share(width, "channels of the MLP"), limit
        matrices = None if bias else _matrices(scope, hidden, share)
        self._run = _quantized(scope, *matrices, limit) if matrices else None
        if self._run is None:
            self._swiglu = scope.bind(swiglu, width=share.count, limit=limit)
            if matrices:
                self._gate_up, self._down = map(scope.product, matrices)
            else:
                self._gate_up = scope.linear(hidden, bias=bias, gate_proj=share, up_proj=share)
                self._down = scope.linear(share, bias=bias, down_proj=hidden)
        self.rounding = (self._run or self._gate_up).rounding
        self._gemv = scope.offer(gemv_mlp, matrices=matrices, limit=limit) if matrices else None
        self.matrices = matrices if self._gemv else None

    def __call__(self, x: Activations) -> Tensor:
        if self._gemv and self.matrices and len(x) <= min(map(most_tokens, self.matrices)):
            return self._gemv(plain(x), *self.matrices, self.limit)
        if self._run:
            return self._run(x)
        return self._down(self._swiglu(self._gate_up(x), self.limit))


class Moe:
    """Routed experts, beside a shared one if there is any. A `softmax` router has no bias."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        limit: Limit,
        make_shared: Callable[[], Projection] | None,
        latent: int | None = None,
        *,
        softmax: bool = False,
    ) -> None:
        hidden, width = config.count("hidden_size"), config.count("moe_intermediate_size")
        count = config.count("n_routed_experts")
        self._routing = routing = _routing(config, count)._replace(softmax=softmax)
        self._route = scope.bind(moe_route, experts=count, routing=routing)
        # Routing is in fp32. A 16-bit product that sums in fp32 is that too, if the weights fit.
        router = scope.view("gate.weight", count, hidden)
        narrow = router.dtype == scope.dtype and scope.device.type != "cpu"
        self._router_dtype = scope.dtype if narrow else torch.float32
        self._router = scope.dense(router.to(scope.device, self._router_dtype, copy=True))
        if softmax:
            self._bias = torch.zeros(count, dtype=torch.float32, device=scope.device)
        else:
            name = scope.spelling("gate.e_score_correction_bias", "gate.expert_bias")
            self._bias = scope.tensor(name, count, dtype=torch.float32)

        held, share = scope.ranks.experts(count, width)
        self._groups, self._shared = scope.ranks.data, make_shared() if make_shared else None
        beside = self._shared if isinstance(self._shared, Mlp) and self._groups.size == 1 else None
        self._experts = Experts(
            scope.at("experts"), held, count, latent or hidden, share, limit, routing.active,
            beside.matrices if beside and beside.limit == limit and not latent else None,
        )  # fmt: skip
        own = held if len(held) < count else None
        self._dispatcher: Dispatcher = AllGatherDispatcher(self._groups, own)
        self.rounding = self._shared.rounding if self._shared else self._experts.rounding

    def __call__(self, given: Activations, spare_rows: int = 0) -> Tensor:
        x, shared = plain(given), None
        if self._shared and not self._experts.adds_shared(len(x)):
            shared = concurrently(partial(self._shared, given), x.device)
        logits = self._router.to_float32(x.to(self._router_dtype))
        routed = Routed(self._expert_input(x), *self._route(logits, self._bias, self._routing))
        arrived = self._dispatcher.dispatch(routed, spare_rows)
        return self._mix(arrived(), given, shared() if shared else None)

    def _expert_input(self, x: Tensor) -> Tensor:
        return x

    def _mix(self, tokens: Routed, given: Activations, shared: Tensor | None) -> Tensor:
        if self._groups.size == 1:
            x = given if tokens.x is plain(given) else tokens.x
            return self._experts(x, *tokens[1:], addend=shared)
        slabs = zip(*(column.split(SLAB_TOKENS) for column in tokens), strict=True)
        out = self._dispatcher.combine(join_phases([self._experts(*s) for s in slabs]), len(given))
        return out if shared is None else out.add_(shared)


class LatentMoe(Moe):
    """MoE whose routed experts work in a narrower space; the router and shared expert do not."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        limit: Limit,
        make_shared: Callable[[], Projection] | None,
        latent: int,
    ) -> None:
        super().__init__(scope, config, limit, make_shared, latent)
        hidden, self._ranks = config.count("hidden_size"), scope.ranks
        self._channels = scope.ranks.share(latent, "channels of the experts' latent")
        self._down = scope.dense(scope.plain_matrix("routed_expert_down_proj", latent, hidden))
        self._up = scope.dense(scope.plain_matrix("routed_expert_up_proj", hidden, self._channels))
        self._norm = None
        if config.flag("latent_moe_use_norm", False):
            eps = config.number("rms_norm_eps")
            self._norm = RmsNorm(scope.at("routed_expert_norm"), latent, eps)

    def _expert_input(self, x: Tensor) -> Tensor:
        return self._down(x)

    def _mix(self, tokens: Routed, given: Activations, shared: Tensor | None) -> Tensor:
        mixture = self._ranks.sum(super()._mix(tokens, given, None))
        if self._norm:
            mixture = self._norm(mixture)
        out = self._up(mixture[:, self._channels.slice])
        return out if shared is None else out.add_(shared)


class _GatedMlp:
    """Qwen's shared expert: an MLP times one sigmoid gate."""

    def __init__(self, scope: Scope, hidden: int, width: int) -> None:
        self._gate = scope.dense(scope.tensor("shared_expert_gate.weight", 1, hidden))
        self._mlp = Mlp(scope.at("shared_expert"), hidden, width)
        self.rounding = self._mlp.rounding

    def __call__(self, x: Activations) -> Tensor:
        return self._mlp(x).mul_(self._gate(x).sigmoid_())


def feed_forward(
    layer: Scope,
    config: Fields,
    limit: Limit = None,
    latent: int | None = None,
    moe_limits: tuple[Limit, Limit] | None = None,
) -> Mlp | Moe:
    """This layer's MLP or mixture, in a family that describes them as DeepSeek does. `moe_limits`
    are those of the routed and the shared experts, where they are not the MLP's."""
    listed = config.per_layer("mlp_layer_types", {"dense": False, "sparse": True})
    leading_dense = config.count("first_k_dense_replace", least=0)
    scope, hidden = layer.at("mlp", "block_sparse_moe"), config.count("hidden_size")
    # An MTP layer, which comes after the list, is of the last kind.
    sparse = listed[min(layer.layer, len(listed) - 1)] if listed else layer.layer >= leading_dense
    if not sparse:
        return Mlp(scope, hidden, config.count("intermediate_size"), limit)
    limit, shared_limit = moe_limits or (limit, limit)
    width = config.count("moe_intermediate_size") * config.count("n_shared_experts", 1, least=0)
    shared = (
        partial(Mlp, scope.at("shared_experts"), hidden, width, shared_limit) if width else None
    )
    if latent:
        return LatentMoe(scope, config, limit, shared, latent)
    return Moe(scope, config, limit, shared)


def qwen_feed_forward(layer: Scope, config: Fields) -> Mlp | Moe:
    """This layer's MLP or mixture, in a Qwen family that has experts."""
    scope, hidden = layer.at("mlp"), config.count("hidden_size")
    every, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.error("mlp_only_layers", "must be a list of layers")
    config.get("intermediate_size")  # is there even where no layer is dense
    if layer.layer in dense or (layer.layer + 1) % every:
        return Mlp(scope, hidden, config.count("intermediate_size"))
    width = config.count("shared_expert_intermediate_size", 0, least=0)
    shared = partial(_GatedMlp, scope, hidden, width) if width else None
    return Moe(scope, config, None, shared, softmax=True)


def _matrices(scope: Scope, hidden: int, share: Share) -> tuple[Matrix, Matrix] | None:
    """gate_up and down, unless the gate's format is not that of the up projection."""
    gate, up = (scope.matrix(name, share, hidden) for name in ("gate_proj", "up_proj"))
    if not can_merge(gate, up):
        return None
    return merged([gate, up]), scope.matrix("down_proj", hidden, share)


def _quantized(scope: Scope, gate_up: Matrix, down: Matrix, limit: Limit) -> Projection | None:
    """The MLP as one operation, which can fuse its activation, if its weights allow that."""
    if not isinstance(gate_up, Quantized) or not isinstance(down, Quantized):
        return None
    traits = dict(weights=(gate_up, down), four_bit=gate_up.four_bit and down.four_bit, limit=limit)
    run = partial(scope.bind(quantised_mlp, **traits), gate_up=gate_up, down=down, limit=limit)
    return Bound(run, rounding(scope.backend(quantised_mlp, **traits), gate_up))


def _routing(config: Fields, experts: int) -> Routing:
    routing = Routing(
        active=config.count("num_experts_per_tok"),
        groups=config.count("n_group"),
        kept_groups=config.count("topk_group"),
        normalise=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor"),
    )
    if experts % routing.groups or experts < 2 * routing.groups:
        raise config.error("n_group", f"must divide the {experts} experts into two or more each")
    if routing.kept_groups > routing.groups:
        raise config.error("topk_group", f"is more than the {routing.groups} groups")
    if routing.active > experts // routing.groups * routing.kept_groups:
        raise config.error("num_experts_per_tok", "is more than the kept groups hold")
    return routing
