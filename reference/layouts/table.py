"""The table of layouts."""

from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.layouts.code_layouts import CODE_LAYOUTS
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.scale_layouts import SCALE_LAYOUTS
from bitparity.reference.layouts.weight_layouts import WEIGHT_LAYOUTS

_PLAIN = (
    Layout(
        name="row_major",
        order="R | C",
        summary="one element after another, row by row, with no padding",
        notes=("FP6 codes held one to a byte, in its low six bits, are in this layout.",),
        source="TensorRT-LLM's linear layout; torchao 0.18's unswizzled scales",
        evidence=Evidence.REAL_CODE,
    ),
    Layout(
        name="column_major",
        order="C R",
        summary="one element after another, column by column, with no padding",
        source="NumPy's Fortran order",
        evidence=Evidence.REAL_CODE,
    ),
)

LAYOUTS: dict[str, Layout] = {
    entry.name: entry for entry in (*_PLAIN, *CODE_LAYOUTS, *SCALE_LAYOUTS, *WEIGHT_LAYOUTS)
}


def layout(name: str | Layout) -> Layout:
    if isinstance(name, Layout):
        return name
    if one_of("layout", name, [*LAYOUTS, *CONTAINERS]) in CONTAINERS:
        raise InputError(
            f"layout is {name!r}, which holds codes and scales together; give it to pack() or "
            "unpack(), and name a layout of one array here."
        )
    return LAYOUTS[name]


def gptq_layouts(bits: int, version: int) -> tuple[Layout, Layout]:
    """Those of `qweight` and of `qzeros`."""
    name = f"gptq.int{one_of('bits', str(bits), ('2', '3', '4', '8'))}"
    return layout(name), layout(f"{name}.zeros_v{whole_number('version', version, 1, 2)}")


def register_layout(entry: Layout) -> Layout:
    """Add a layout to the table, which also gives it its contracts."""
    if entry.name in CONTAINERS or LAYOUTS.setdefault(entry.name, entry) != entry:
        raise InputError(f"another layout is already named {entry.name!r}; choose a new name.")
    return entry
