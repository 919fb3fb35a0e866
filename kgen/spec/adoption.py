"""What `kgen adopt` found in a model: all that is needed to write its swap.py again."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from kgen.errors import UsageError
from kgen.spec.flags import parse_command
from kgen.spec.variant import ACTIVATIONS, DTYPES, MATHS, Spec
from kgen.spec.weights import WEIGHTS

ADOPT_COMMAND = "kgen adopt"

QUANTISED_BY_SWAP = [name for name, weights in WEIGHTS.items() if weights.has_layer]


def for_weights(kind: str, weights: str) -> str:
    stem = kind.removesuffix("_lora")
    return f"{stem}_{weights}{kind.removeprefix(stem)}"


# Each kind of site, by its name in _kgen_swap.py, and the module that serves it, if it needs one.
SITES = {
    "loss": "linear_cross_entropy",
    "scaled_loss": "linear_cross_entropy --name scaled_loss --epilogue 'scale * x' "
    "--input scale:scalar",
    "capped_loss": "linear_cross_entropy --name capped_loss --epilogue 'cap * tanh(scale * x)' "
    "--input cap:scalar --input scale:scalar",
    "log_probs": "linear_log_probs",
    "capped_log_probs": "linear_log_probs --name capped_log_probs "
    "--epilogue 'cap * tanh(scale * x)' --input cap:scalar --input scale:scalar",
    **{f"experts_{name}": f"experts --activation {name}" for name in ACTIVATIONS},
    **{f"experts_{name}_lora": f"experts --activation {name} --lora" for name in ACTIVATIONS},
    **{f"gated_{name}": f"swiglu --activation {name}" for name in ACTIVATIONS},
    **{f"linear_{name}": f"linear --activation {name}" for name in ACTIVATIONS},
    "unaligned": "linear",
    **{name: f"linear --weights {name}" for name in QUANTISED_BY_SWAP},
    **{f"stored_{name}": f"linear --weights {name}" for name in WEIGHTS},
    "lora": "linear --lora",
    **{f"lora_{name}": f"linear --weights {name} --lora" for name in WEIGHTS},
    "block": "qkv",
    "block_lora": "qkv --lora",
    **{f"mlp_{name}": f"mlp --activation {name}" for name in ACTIVATIONS},
    **{f"mlp_{name}_lora": f"mlp --activation {name} --lora" for name in ACTIVATIONS},
    "rope": "qkv",
    "norm": "",
}
_OF_BLOCKS = "block", "mlp_"
# A block's kinds for quantised weights, such as block_nf4 and mlp_silu_nf4_lora.
SITES |= {
    for_weights(kind, name): f"{command} --weights {name}"
    for kind, command in SITES.items()
    for name in WEIGHTS
    if kind.startswith(_OF_BLOCKS)
}
WIDE_SITES = tuple(site for site in SITES if not WEIGHTS.keys() & site.split("_"))
_COMMAND = re.compile(
    rf"{ADOPT_COMMAND} --dtype (?P<dtype>\w+) --sites (?P<sites>[\w,]+) --cases (?P<cases>\w+)"
    r"( --math (?P<math>\w+))?( --cpu (?P<cpu>torch))?(?P<no_shim> --no-shim)?"
)
_NO_SITES = "none"


@dataclass(frozen=True)
class Adoption:
    dtype: str  # A key of DTYPES, or "any".
    sites: tuple[str, ...]  # Keys of SITES.
    cases: str = ""  # A checksum of cases.csv, which can hold no header of its own.
    cpu: str | None = None  # This and the next are flags of its modules.
    shim: bool = True
    math: str | None = None  # What blocks and MLPs multiply in, if not in the dtype.

    @classmethod
    def parse(cls, command: str) -> "Adoption":
        if not (found := _COMMAND.fullmatch(" ".join(command.split()))):
            raise UsageError(
                f"it must be `{ADOPT_COMMAND} --dtype DTYPE --sites KINDS --cases SUM`."
            )
        sites = set(found["sites"].split(",")) - {_NO_SITES}
        if found["dtype"] not in (*DTYPES, "any"):
            raise UsageError(f"--dtype is one of {', '.join(DTYPES)}, any; got {found['dtype']!r}.")
        if unknown := sites - SITES.keys():
            raise UsageError(f"--sites are among {', '.join(SITES)}; got {min(unknown)!r}.")
        if len(sites & WEIGHTS.keys()) > 1:
            raise UsageError(f"--sites may hold only one of {', '.join(QUANTISED_BY_SWAP)}.")
        if found["math"] not in (None, *MATHS):
            raise UsageError(f"--math is one of {', '.join(MATHS)}; got {found['math']!r}.")
        flags = found["cpu"], not found["no_shim"], found["math"]
        return cls(found["dtype"], in_order(sites), found["cases"], *flags)

    def after(self, earlier: "Adoption") -> "Adoption":
        """Keeps the earlier kinds and flags, since another model may use the folder.

        Quantising and --math are left out: they would change this model without being asked for.
        """
        kept = [site for site in earlier.sites if site not in QUANTISED_BY_SWAP]
        flags: dict = {"cpu": self.cpu or earlier.cpu, "shim": self.shim and earlier.shim}
        return replace(self, sites=in_order({*self.sites, *kept}), **flags)

    def with_flags(self, spec: Spec) -> Spec:
        """A module's own flags stand, unless these were given."""
        return replace(spec, cpu=self.cpu or spec.cpu, shim=self.shim and spec.shim)

    @property
    def command(self) -> str:
        sites = ",".join(self.sites) or _NO_SITES
        words = [ADOPT_COMMAND, f"--dtype {self.dtype} --sites {sites} --cases {self.cases}"]
        words += [f"--math {self.math}"] if self.math else []
        words += [f"--cpu {self.cpu}"] if self.cpu else []
        words += [] if self.shim else ["--no-shim"]
        return " ".join(words)

    @property
    def modules(self) -> dict[str, Spec]:
        specs = {site: module_for(site, self.dtype) for site in self.sites if SITES[site]}
        return {site: self.with_flags(spec) for site, spec in specs.items()}

    @property
    def modules_with_math(self) -> dict[str, Spec]:
        """For the same sites in calls of many rows. Other formats of weight stay wide."""
        if self.math is None:
            return {}
        math = WEIGHTS[self.math]
        return {
            site: replace(spec, math=math)
            for site, spec in self.modules.items()
            if site.startswith(_OF_BLOCKS) and spec.weights in (None, math)
        }

    @property
    def all_modules(self) -> list[Spec]:
        return [*self.modules.values(), *self.modules_with_math.values()]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(DTYPES) if self.dtype == "any" else (self.dtype,)

    @property
    def weights(self) -> str | None:
        return next((site for site in self.sites if site in WEIGHTS), None)


def in_order(sites: Collection[str]) -> tuple[str, ...]:
    return tuple(site for site in SITES if site in sites)


def site_of(kernel: str) -> str:
    """The kind of site whose module has this kernel of swap.py."""
    return re.sub("^(packed|projection)", "block", kernel)


def module_for(site: str, dtype: str) -> Spec:
    return parse_command(f"{SITES[site]} --dtype {dtype} --shared")
