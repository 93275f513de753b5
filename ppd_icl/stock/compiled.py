"""A compiled network: its inputs, its answers, and its folder."""

import dataclasses
import hashlib
import json
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import numpy as safetensors
from scipy.spatial import distance

from ppd_icl.errors import InputError, expect, require, warn
from ppd_icl.stock.llama import NAMES, NORM_EPSILON, ROPE_THETA, Llama
from ppd_icl.support import files
from ppd_icl.tasks import Context

FORMAT, FORMAT_VERSION = "ppd-icl compiled model", 2

CONFIG, WEIGHTS = "config.json", "model.safetensors"
CARD, EXAMPLE = "README.md", "example.npz"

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

# How many lengthscales from the origin a row and a query may be. Distances come from
# squares, which lose their digits further out.
RADIUS, QUERY_RADIUS = 40, 100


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


def crowding(x: NDArray, lengthscale: ArrayLike) -> float:
    """How many rows lie near a row: Σ_i κ(x_i, x_j), averaged over j."""
    squares = distance.pdist(x / np.asarray(lengthscale), "sqeuclidean")
    return float(1 + 2 * np.exp(-squares / 2).sum() / len(x))


def usual_crowding(rows: int, d: int) -> float:
    """A crowding that full tables from the paper's prior stay below."""
    return min(1.5 * (1 + (rows - 1) * (1 + 2 * 1.25**2 / d) ** (-d / 2)), rows)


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
      error: mean TVs on full tables, as `compile` measured them: `tv_to_exact_gp` and
        `tv_to_weights` on the prior's rows, and each with `worst_` before it, over
        rows that are more or less spread out.
      card: in Markdown, the errors, what each direction means and what each layer does.
      crowding: the most rows that may lie near a row, as the mean of Σ_i κ(x_i, x_j).
        It equals `rows` unless the network loses its accuracy on crowded ones.
    """

    module: Llama
    params: dict[str, NDArray] = dataclasses.field(repr=False)
    edges: NDArray = dataclasses.field(repr=False)
    rows: int
    gp: dict[str, Any]
    error: dict[str, float]
    card: str = dataclasses.field(repr=False)
    crowding: float = math.inf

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
        for name, z, most in (("row", x, RADIUS), ("query", queries, QUERY_RADIUS)):
            require(
                np.linalg.norm(z / lengthscale, axis=1).max() <= most,
                f"a {name} is over {most} lengthscales from the origin, where float32 "
                "loses its distances; centre the features, or leave it out",
            )
        near = crowding(x, lengthscale)
        require(
            near <= 1.001 * self.crowding,
            f"the rows are too crowded for this network: {near:.3g} lie near each, and "
            f"it is accurate up to {self.crowding:.3g}; use fewer rows, or compile it "
            "again with the default depth or a larger noise",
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
        return self._embedded(*self._checked(x, y, queries))

    def _embedded(self, context: Context, queries: NDArray) -> dict[str, NDArray]:
        z, allowed = self.module.tokens(context, queries, np)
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

    def _example(self) -> dict[str, NDArray]:
        """The inputs for a full table and one query, with their `probabilities`."""
        lengthscale, rng = np.array(self.gp["lengthscale"]), np.random.default_rng(0)
        z = rng.normal(0, len(lengthscale) ** -0.5, (self.rows + 1, len(lengthscale)))
        y = (self.gp["amplitude"] * np.sin(z[1:].sum(1))).astype(np.float32)
        x = (1.25 * z * lengthscale).astype(np.float32)
        table = Context(x[1:], y), x[:1]
        answer = np.asarray(_probabilities(self.module, self.params, *table))
        return self._embedded(*table) | {"probabilities": answer}

    def _settings(self) -> dict[str, Any]:
        """What `config.json` has under `ppd_icl`, but for the digests."""
        own = {name: getattr(self.module, name) for name in _LAYOUT}
        own |= {name: getattr(self, name) for name in ("rows", "gp", "error")}
        most = float(min(self.crowding, self.rows))
        return own | {"edges": self.edges.tolist(), "crowding": most}

    def _digest(self) -> str:
        """A SHA-256 of the settings and the weights, whatever their files' layout."""
        settings = self._settings() | {k: getattr(self.module, k) for k in _SIZES}
        total = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for _, weight in sorted(tensors(self.params).items()):
            total.update(weight.data)
        return total.hexdigest()

    def save(self, folder: files.PathLike) -> None:
        """Writes what `LlamaForCausalLM` opens, the card, and an example.

        Args:
          folder: a new or empty one, or one that holds a compiled model to replace.
        """
        files.claim_folder(folder, "compile", check_folder(folder))
        digests = {"digest": self._digest(), "card_digest": _text_digest(self.card)}
        with files.atomic_folder(folder, CONFIG) as scratch:
            # Hugging Face asks whose layout the matrices are in.
            data = safetensors.save(tensors(self.params), {"format": "pt"})
            (scratch / WEIGHTS).write_bytes(data)
            files.write_text(scratch / CARD, self.card)
            np.savez_compressed(scratch / EXAMPLE, **self._example())  # type: ignore[arg-type]
            content = config(self.module) | {"ppd_icl": self._settings() | digests}
            files.write_json(scratch / CONFIG, FORMAT, FORMAT_VERSION, content)


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def check_folder(folder: files.PathLike) -> bool:
    """Refuses to write over anyone's work. Returns whether a model is there."""
    path = files.at(folder)
    has_model = files.holds(path / CONFIG, FORMAT)
    files.check_folder(path, "compile", has_model)
    if (path / CONFIG).exists():
        card = load(path).card  # Weights that were trained since do not load.
        own = files.read_json(path / CONFIG, FORMAT, FORMAT_VERSION)["ppd_icl"]
        require(
            not card or _text_digest(card) == own.get("card_digest"),
            f"{path / CARD} may have been edited since it was compiled; move it away, "
            "or give another folder",
        )
    return has_model


def _migrated(compiled: Compiled) -> Compiled:
    """Version 1 has no digest, and its wide weights lose digits on crowded rows.

    So its values are checked one by one, and it gets a limit on crowding: the prior's,
    or 16,000 (noise / amplitude)⁴ if that is more. The second is an estimate of where
    the TV nears 0.02, from 64 rows at a noise of 0.2.
    """
    module, gp, params = compiled.module, compiled.gp, compiled.params
    expect(all(np.isfinite(w).all() for w in (*params.values(), compiled.edges)))
    expect(np.isclose(params["norm"][-1] * module.width**0.5, module.anchor))
    expect(module.places in (0, compiled.rows))
    if not module.places:
        return compiled
    usual = usual_crowding(compiled.rows, len(gp["lengthscale"]))
    most = max(usual, 16_000 * (gp["noise"] / gp["amplitude"]) ** 4)
    return dataclasses.replace(compiled, crowding=most)


def load(folder: files.PathLike) -> Compiled:
    """Reads a compiled model. It needs no PyTorch, and the files can name no code.

    Args:
      folder: that `ppd-icl compile` or `Compiled.save` wrote.
    """
    path = files.at(folder)
    stored = files.read_json(path / CONFIG, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "compile the model again, into a new folder"):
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
        compiled = Compiled(module, params, edges, own["rows"], gp, own["error"], card)
        if stored["format_version"] == 1:
            return _migrated(compiled)
        compiled = dataclasses.replace(compiled, crowding=own["crowding"])
        expect(compiled._digest() == own["digest"])
        return compiled
