"""The paper's whole network as matrices: embedding, layers, ReLU head and bins."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jax import Array
from numpy.typing import NDArray

from ppd_icl import bins
from ppd_icl.constructions import relu_head
from ppd_icl.errors import require
from ppd_icl.kernels import Kernel, matmul
from ppd_icl.models.model import Model
from ppd_icl.support import naming
from ppd_icl.support.arrays import named
from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, dense, literal
from ppd_icl.transformer.finish import Finish
from ppd_icl.transformer.weights import require_fixed_depth


class Exported(NamedTuple):
    """A whole model, in two forms.

    Attributes:
      arrays: NumPy arrays by name, fit for `numpy.savez`.
      module, params: `module.apply({"params": params}, context, queries)` gives the
        logits of the bins, [q, bins], or whatever your own module gives.
    """

    arrays: dict[str, NDArray]
    module: nn.Module
    params: dict[str, Any]


@struct.dataclass
class _Matrices:
    embedding: Any
    layers: list[dense.DenseLayer]
    readout: Any
    head: list[dict[str, Any]]
    logits: Any


class PaperNetwork(nn.Module):
    """One sequence of n + 1 tokens for each query. Its params are named in `shapes`."""

    structure: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    kernel: Kernel

    @nn.compact
    def __call__(self, context: Context, queries: Array) -> Array:
        leaves = [self.param(k, nn.initializers.zeros, s) for k, s in self.shapes]
        parts, context = self.structure.unflatten(leaves), context.cleaned(queries)
        n = len(context.y)
        real = jnp.append(context.masked(jnp.ones(n)) > 0, True)
        groups = literal.token_groups(real, 0, n)

        def answer(query: Array) -> Array:
            x, y = jnp.vstack([context.x, query]), jnp.append(context.y, 1)
            inputs = jnp.column_stack([x, y, jnp.ones_like(y), groups["query"]])
            z = matmul(inputs, parts.embedding.T)
            for layer in parts.layers:
                z = literal.apply_layer(layer, self.kernel, z, groups)
            network = [(each["W"], each["b"]) for each in parts.head]
            psi = relu_head.relu_network(network, matmul(parts.readout, z[-1]))
            return matmul(parts.logits, psi)

        return jax.vmap(answer)(queries)


def _relu_head(model: Model, finish: Finish, width: int) -> tuple[list, dict[str, Any]]:
    """The floor moves the first layer's knots, and the scales multiply the last."""
    require(
        finish.is_formula,
        "an MLP head takes logarithms, and is no ReLU network; use `model.weights`, "
        "which holds it",
    )
    limit = 2 * float(np.abs(model.edges).max())
    low = (
        float(model.gp.noise) ** 2 / 4 if finish.floor is None else float(finish.floor)
    )

    def before_floor(tau: NDArray) -> NDArray:
        if finish.floor is None:
            return tau
        excess = float(finish.sharpness) * (tau / low - 1)
        return low * (
            1 + (excess + np.log(-np.expm1(-excess))) / float(finish.sharpness)
        )

    variances = low * (1 + 1e-4), max(limit**2, 4 * low)
    *hidden, (W, b) = relu_head.psi_network(width, limit, variances, before_floor)
    scale = np.exp(np.asarray(finish.params.get("log_scale", np.zeros(2)), float))
    ranges = {"mean_range": (-limit, limit), "variance_range": variances}
    return [
        {"W": W, "b": b} for W, b in (*hidden, (scale[:, None] * W, scale * b))
    ], ranges


def export(model: Model, width: int = 1024) -> Exported:
    """All that the model computes with, so that it runs without this package.

    Args:
      model: one with a Flax module, or one transformer that reads all rows at once.
      width: of each of the ReLU head's two hidden layers. Its error falls as 1/width².

    Returns:
      `arrays`, a dictionary of NumPy arrays, and the same network as a Flax `module`
      with its `params`.
    """
    family, edges = model.architecture.family, np.asarray(model.edges)
    if hasattr(family, "module"):
        params = jax.device_get(model.params)
        flat = traverse_util.flatten_dict(params, sep=".")
        return Exported(flat | {"edges": edges}, family.module(model), params)
    require(
        family.is_normal and not model.weights.is_cached,
        "cached weights, mixtures and expectation propagation are not the paper's "
        "network; use `ppd_icl.transformer.dense.export` on their weights",
    )
    weights, d = checks.checked(model.weights, edges.dtype), model.architecture.tasks.d
    require_fixed_depth(weights)
    picks, names = dense.selectors(weights, d, None), dense.labels(weights, d)
    inputs = [*names[:d], "label", "one", "is_query"]
    head, ranges = _relu_head(model, weights.finish or Finish(), width)
    rows = [weights.readout[name] for name in ("mean", "variance")]
    parts = _Matrices(
        embedding=np.array(names)[:, None] == np.array(inputs),
        layers=dense.export(weights, d),
        readout=np.stack([dense.vector(row, picks, edges.dtype) for row in rows]),
        head=head,
        logits=np.asarray(bins.midpoints(model.edges))[:, None] ** np.array([1, 2]),
    )
    params = {name: np.asarray(a, edges.dtype) for name, a in named(parts).items()}
    facts = {
        "edges": edges,
        "kernel": naming.name_of(weights.kernel),
        "coordinates": names,
    }
    facts |= ranges
    for i, layer in enumerate(parts.layers):
        for j, each in enumerate(layer.heads):
            own = {name: getattr(each, name) for name in ("keys", "absolute", "root")}
            own |= {"kernel": naming.name_of(each.kernel)} if each.kernel else {}
            facts |= {f"layers.{i}.heads.{j}.{k}": v for k, v in own.items()}
    shapes = tuple((name, a.shape) for name, a in params.items())
    module = PaperNetwork(jax.tree.structure(parts), shapes, weights.kernel)
    return Exported(params | {k: np.array(v) for k, v in facts.items()}, module, params)
