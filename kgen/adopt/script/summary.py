"""What `kgen adopt --script` prints: each site and each other product, with its line."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kgen.adopt.script.learning import Lesson, rows_needed
from kgen.adopt.script.patch import ACTIVATIONS, FEWEST_CLASSES, is_within
from kgen.adopt.script.records import Outcome, Place, Product
from kgen.adopt.script.source import Edit
from kgen.runtime.swap.report import _grouped, _outside_blocks

KINDS = {"capped_loss": "loss, with a cap", "scaled_loss": "loss, with a scale"}
FROM_THE_TABLE = "mlp_", "gated_", "linear_", "experts_"
LOSS_CALL = "linear_cross_entropy(x, weight, target)"
TORCHS_TRANSFORMER = "torch/nn/modules/transformer.py"
ON_THE_CPU = (
    "That ran on the CPU, with torch in place of each kernel. It checked the edits and the sites, "
    "but no kernel and no speed. On a GPU, this command checks the kernels too."
)
ON_A_GPU = "That ran the kernels on the GPU, on calls of every size. It measured no speed."
FEW_ROWS = (
    "A call with fewer rows than its limit, as in this run, stays with torch. "
    "swap(model, min_rows=0) fuses it anyway."
)
COMPILED = (
    "The script uses torch.compile, which was off in both runs. Compiled code leaves the patch's "
    "calls to the compiler, so time the script both with it and without."
)
QUANTISED = (
    "This model is quantised, and --script serves only wide weights. Run `kgen adopt` on its name "
    "or its folder, and add `--weights nf4` if bitsandbytes quantises it as it loads."
)


class Row(NamedTuple):
    kind: str
    name: str
    place: Place
    fate: str


def table(lesson: Lesson, patch: Path) -> Iterator[str]:
    seen, tokens = lesson.seen, lesson.tokens
    count = f"{tokens[0]}" if len(tokens) == 1 else f"{tokens[0]} to {tokens[-1]}"
    for name, place, dtype in seen.models:
        cast = "" if dtype == seen.dtype else f" and {seen.dtype} products"
        cast = f" under {seen.dtype} autocast" if seen.has_autocast else cast
        yield f"{name} ({place}), with {dtype} parameters{cast}, on {count} rows"
    rows = [*_sites(lesson), *_edits(lesson, patch), *_products(lesson)]
    groups: dict[tuple, dict[str, str]] = defaultdict(dict)
    for row in rows:
        groups[row.kind, str(row.place), row.fate][row.name] = ""
    cells = [(kind, _grouped(names)[""], *rest) for (kind, *rest), names in groups.items()]
    widths = [min(max(len(each[i]) for each in cells), 48) for i in range(3)] if cells else []
    for *first, fate in cells:
        yield "  ".join(["", *map(str.ljust, first, widths), fate])


def verdict(lesson: Lesson) -> Iterator[str]:
    seen = lesson.seen
    if seen.is_quantised:
        yield QUANTISED
    if not any(x.fused for x in (lesson.of_swap, *lesson.of_edits.values())):
        if not seen.is_quantised:
            yield "Nothing was fused, so this model gains nothing from swap."
        return
    yield from lesson.check.lines
    yield ON_A_GPU if seen.step.device == "cuda" else ON_THE_CPU
    if seen.step.device != "cuda" and seen.dtype == "fp32":
        yield "If its products have another dtype on a GPU, as under autocast, give that --dtype."
    limits = [*map(rows_needed, lesson.of_edits.values())]
    limits += [seen.findings.min_rows.get(kind, 0) for kind in lesson.of_swap.fused]
    if max(limits) > lesson.tokens[-1]:
        yield FEW_ROWS
    if any("transformers" in place.file.parts for _, place, _ in seen.models):
        yield "This is a model of transformers. For its trainers and LoRA, adopt its config too."
    if seen.was_compiled:
        yield COMPILED


def _kind(kind: str) -> str:
    return kind.replace("_", ", ", 1) if kind.startswith(FROM_THE_TABLE) else KINDS.get(kind, kind)


def _from(rows: int) -> str:
    return f", from {rows} rows" if rows else ""


def _place_of_site(lesson: Lesson, name: str) -> Place:
    """Its forward, or for a library's module, the user's line that calls it."""
    own = lesson.seen.places[name]
    inside = [x.place for x in lesson.seen.products if is_within(x.module, name)]
    is_users = any(place.file == own.file for place in lesson.seen.lines)
    return own if is_users or not inside or "torch" not in own.file.parts else inside[0]


def _sites(lesson: Lesson) -> Iterator[Row]:
    findings, counts = lesson.seen.findings, lesson.of_swap.counts
    edited = [(name, x.fused) for x in lesson.of_edits.values() for name in x.owners if x.fused]
    for name, kind in _outside_blocks(findings.sites).items():
        if any(is_within(name, owner) and kind in (*kinds, "unaligned") for owner, kinds in edited):
            continue  # Its edit's row stands for it.
        reasons = [reason for each, reason in counts if each == kind]
        fate = f"swapped{_from(findings.min_rows.get(kind, 0))}"
        if reasons and None not in reasons:
            fate = f"swapped, but it stepped aside: {reasons[0]}"
        yield Row(_kind(kind), name, _place_of_site(lesson, name), fate)


def _edits(lesson: Lesson, patch: Path) -> Iterator[Row]:
    for edit, outcome in lesson.of_edits.items():
        fate = f"needs an edit: see {patch}" if edit.changes else "has its edit"
        fate += _from(rows_needed(outcome))
        for kind in map(_kind, outcome.fused):
            if edit.method == "residual":
                has_norm = any("norm" in (x.given or "") for _, x in outcome.cases if x)
                kind += ", with its norm and residual" if has_norm else ", with its residual"
            for name in outcome.owners or _running_at(lesson, edit):
                yield Row(kind, name, edit.place, fate)
        if edit.method == "rope" and not outcome.fused and outcome.reason:
            is_helper = any(x.fused == ["rope"] for x in lesson.of_edits.values())
            if not is_helper:
                yield Row("rope", "-", edit.place, f"left to torch: {outcome.reason}")


def _is_under(product: Product, edit: Edit) -> bool:
    places = [place for place, _ in product.stack if place.file == edit.place.file]
    return any(place.line in edit.lines for place in places)


def _running_at(lesson: Lesson, edit: Edit) -> list[str]:
    """For an edit of a function, the modules whose products it has."""
    products = [x for x in lesson.seen.products if _is_under(x, edit)]
    weights = lesson.of_edits[edit].weights
    return [x.module for x in products if x.weight in weights or x.loss] or ["-"]


def _products(lesson: Lesson) -> Iterator[Row]:
    weights = lesson.fused_weights
    for product in lesson.seen.products:
        edits = {edit: x for edit, x in lesson.of_edits.items() if _is_under(product, edit)}
        is_head = product.loss and any(e.method == "head" and x.fused for e, x in edits.items())
        if not is_head and (product.weight not in weights or _is_missed_loss(lesson, product)):
            kind = "loss" if product.loss else "attention" if "attention" in product.op else ""
            fate = f"left to torch: {_reason(lesson, product, edits)}"
            place = next((x.place for x in edits if x.method == "head"), product.place)
            yield Row(kind or product.op, product.module, place, fate)


def _is_missed_loss(lesson: Lesson, product: Product) -> bool:
    """A head may reach a kernel as a layer, and still not have its loss fused."""
    return bool(product.loss) and not any("loss" in kind for kind in lesson.of_swap.fused)


def _reason(lesson: Lesson, product: Product, edits: dict[Edit, Outcome]) -> str:
    reasons = {edit.method: x.reason for edit, x in edits.items() if x.reason}
    skipped = lesson.seen.findings.skipped
    owners = [name for name in skipped if is_within(product.module, name)]
    of_owner = skipped[max(owners, key=len)] if owners else None
    if product.loss:
        if product.columns < FEWEST_CLASSES:
            return f"it has only {product.columns} classes, so its logits cost little"
        why = reasons.get("head") or of_owner or "kgen is not sure how to edit this line"
        if product.loss == "log_softmax":
            why = "its loss is spelled out with log_softmax"
        return f"{why}. The call to write is {LOSS_CALL}"
    if "attention" in product.op:
        return "the attention itself stays with torch"
    if not product.rows:
        return f"kgen has no op for {product.op}"
    if product.weight is None:
        return "neither of its matrices is a parameter"
    if any(lesson.seen.places[name].file.match(TORCHS_TRANSFORMER) for name in owners):
        return "swap does not fuse torch's own transformer layers"
    if reason := reasons.get("activated") or of_owner or reasons.get("residual"):
        return reason
    if product.next_op in ACTIVATIONS:
        call = f"linear_{product.next_op}(x, weight, bias)"
        return f"kgen is not sure how to edit this line. The call to write is {call}"
    return "nothing round it is fused, and cuBLAS is as fast on a product alone"
