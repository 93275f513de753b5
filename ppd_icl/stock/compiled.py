"""A compiled network: its inputs, its answers, and its folder."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import numpy as safetensors

from ppd_icl.errors import InputError, expect, require, warn
from ppd_icl.stock.llama import NAMES, NORM_EPSILON, ROPE_THETA, Llama
from ppd_icl.support import files
from ppd_icl.tasks import Context

FORMAT, FORMAT_VERSION = "ppd-icl compiled model", 1

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"

# A module's fields, with their names in `LlamaConfig`.
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "head_width": "head_dim",
    "hidden": "intermediate_size",
    "bins": "vocab_size",
}
_LAYOUT = "anchor", "places", "is_shared"
_LAST = {"norm": "model.norm.weight", "head": "lm_head.weight"}

# In lengthscales. Distances come from squares, which lose digits this far out.
_RADIUS = 20


def _name(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{NAMES[name]}.weight"


def tensors(params: dict[str, Any]) -> dict[str, NDArray]:
    """A `Llama`'s parameters under Hugging Face's names. No word is ever embedded."""
    found = {theirs: params[ours] for ours, theirs in _LAST.items()}
    found |= {_name(i, k): w for k in NAMES for i, w in enumerate(params[k])}
    found["model.embed_tokens.weight"] = 0 * params["head"]
    return {name: np.ascontiguousarray(w, np.float32) for name, w in found.items()}


def config(module: Llama) -> dict[str, Any]:
    """What `LlamaConfig` takes, for this module."""
    return {theirs: getattr(module, ours) for ours, theirs in _SIZES.items()} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_key_value_heads": module.heads,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
        "use_cache": False,
        "dtype": "float32",
        "bos_token_id": None,
        "eos_token_id": None,
    }


@jax.jit(static_argnums=0)
def _probabilities(module: Llama, params: Any, context: Context, queries: Any) -> Any:
    return jax.nn.softmax(module.apply({"params": params}, context, queries))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    """A Llama whose logits are the bins of a GP's predictive distribution.

    Attributes:
      module, params: the network in Flax. `train` takes both.
      edges: of the bins, [C + 1].
      rows: the most that it reads.
      gp: the `lengthscale`, `amplitude` and `noise` that it was compiled for.
      error: mean TVs on full tables from the prior, as `compile` measured them.
      card: in Markdown, what each direction means and what each layer does.
    """

    module: Llama
    params: dict[str, NDArray] = dataclasses.field(repr=False)
    edges: NDArray = dataclasses.field(repr=False)
    rows: int
    gp: dict[str, Any]
    error: dict[str, float]
    card: str = dataclasses.field(repr=False)

    @property
    def parameters(self) -> int:
        """How many there are, without the embedding, which is never used."""
        return sum(map(math.prod, self.module.shapes.values()))

    def _checked(self, *given: ArrayLike) -> tuple[Context, NDArray]:
        try:
            x, y, queries = arrays = [np.asarray(a, np.float32) for a in given]
        except (TypeError, ValueError):
            raise InputError(
                "x, y and the queries must be numbers; convert them"
            ) from None
        lengthscale = np.array(self.gp["lengthscale"])
        require(
            x.shape[1:] == queries.shape[1:] == lengthscale.shape
            and y.shape == x.shape[:1]
            and len(queries),
            f"x, y and the queries have the shapes {[a.shape for a in arrays]}; give "
            f"[n, {len(lengthscale)}], [n] and [q, {len(lengthscale)}]",
        )
        require(
            1 <= len(y) <= self.rows,
            f"there are {len(y)} rows, and this network reads 1 to {self.rows}; use "
            "fewer, or compile it for more",
        )
        require(
            all(np.isfinite(a).all() for a in arrays),
            "x, y or the queries have a missing or infinite value; remove those rows",
        )
        if np.linalg.norm(x / lengthscale, axis=1).max() > _RADIUS:
            warn(
                f"some rows are over {_RADIUS} lengthscales from the origin, where "
                "float32 loses their distances; centre the features"
            )
        if np.mean((y < self.edges[0]) | (y > self.edges[-1])) > 0.25:
            warn(
                f"many labels are outside the bins, which end at {self.edges[-1]:.3g}; "
                "centre and rescale them, or compile for a larger amplitude"
            )
        return Context(x, y), queries

    def inputs(
        self, x: ArrayLike, y: ArrayLike, queries: ArrayLike
    ) -> dict[str, NDArray]:
        """The keywords `inputs_embeds`, `attention_mask` and `position_ids`.

        The batch is one sequence that ends with all the queries; or, for weights that
        are not cached, one sequence for each. In both cases the bins' logits are
        `logits[:, n + 1:]`, in the order of the queries.

        Args:
          x, y: the rows' features and labels, [n, d] and [n].
          queries: [q, d].
        """
        z, allowed = self.module.layout.tokens(*self._checked(x, y, queries), np)
        mask = np.where(allowed, np.float32(0), np.finfo(np.float32).min)
        return {
            "inputs_embeds": z,
            "attention_mask": np.tile(mask, (len(z), 1, 1, 1)),
            "position_ids": np.zeros(z.shape[:2], np.int64),
        }

    def probabilities(self, x: ArrayLike, y: ArrayLike, queries: ArrayLike) -> NDArray:
        """Of each bin, [q, C], from the Flax module in float32.

        Args:
          x, y, queries: as for `inputs`.
        """
        context, checked = self._checked(x, y, queries)
        size = 1024 if self.module.is_shared else 8
        chunks = np.split(checked, range(size, len(checked), size))
        return np.vstack(
            [_probabilities(self.module, self.params, context, c) for c in chunks]
        )

    def save(self, folder: files.PathLike) -> None:
        """Writes what `LlamaForCausalLM.from_pretrained` opens, and the card.

        Args:
          folder: a new or empty one, or one that holds a compiled model to replace.
        """
        check_folder(folder)
        own = {name: getattr(self.module, name) for name in _LAYOUT}
        own |= {name: getattr(self, name) for name in ("rows", "edges", "gp", "error")}
        with files.atomic_folder(folder, CONFIG) as scratch:
            # Hugging Face asks whose layout the matrices are in.
            data = safetensors.save(tensors(self.params), {"format": "pt"})
            (scratch / WEIGHTS).write_bytes(data)
            files.write_text(scratch / CARD, self.card)
            content = config(self.module) | {"ppd_icl": own}
            files.write_json(scratch / CONFIG, FORMAT, FORMAT_VERSION, content)


def check_folder(folder: files.PathLike) -> None:
    """Nothing of the user's own is written over."""
    path = files.at(folder)
    require(path.is_dir() or not path.exists(), f"{path} is a file; give a folder")
    is_taken = any((path / name).exists() for name in (CONFIG, WEIGHTS, CARD))
    require(
        not is_taken or files.holds(path / CONFIG, FORMAT),
        f"{path} has a {CONFIG}, {WEIGHTS} or {CARD} that is no compiled model's; give "
        "another folder",
    )


def load(folder: files.PathLike) -> Compiled:
    """Reads a compiled model. It needs no PyTorch, and the files can name no code.

    Args:
      folder: that `ppd-icl compile` or `Compiled.save` wrote.
    """
    path = files.at(folder)
    stored = files.read_json(path / CONFIG, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "compile the model again"):
        own, found = stored["ppd_icl"], safetensors.load((path / WEIGHTS).read_bytes())
        sizes = {ours: stored[theirs] for ours, theirs in _SIZES.items()}
        module = Llama(**sizes, **{name: own[name] for name in _LAYOUT})
        params = {ours: found[theirs] for ours, theirs in _LAST.items()}
        for name in NAMES:
            params[name] = np.stack(
                [found[_name(i, name)] for i in range(module.layers)]
            )
        edges, gp = np.array(own["edges"], float), own["gp"]
        expect({name: w.shape for name, w in params.items()} == module.shapes)
        expect(len(found) == len(NAMES) * module.layers + 3)
        expect(edges.shape == (module.bins + 1,) and len(gp["lengthscale"]))
        card = (path / CARD).read_text("utf-8") if (path / CARD).exists() else ""
        return Compiled(module, params, edges, int(own["rows"]), gp, own["error"], card)
