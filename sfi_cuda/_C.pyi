from collections.abc import Callable, Sequence

_Described = tuple[int, int, Sequence[int], Sequence[int]]

DTYPES: dict[str, int]
HAS_AMX: bool
IS_AMD_AVX512: bool
STREAMED_ROWS: int

def has_cuda() -> bool: ...
def available_isas() -> list[str]: ...
def get_isa() -> str: ...
def set_isa(name: str, /) -> None: ...
def is_boundary(utf8: bytes) -> bool: ...
def last_refusal() -> str: ...
def kernel_seconds() -> float: ...
def op_names() -> list[str]: ...
def layer_layout(
    sink: int,
    budget: int,
    scouted: int,
    pack: bool,
    fine_sketch: bool,
    estimate_unread: bool,
    dtype: str,
    fp8: bool,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int,
    mla: bool,
    page_size: int,
    pages: int,
    slots: int,
    /,
) -> dict[str, tuple[str, list[int], list[int]]]: ...

class Tape:
    def add_elementwise(self, op: str, tensors: list[_Described], number: float, /) -> None: ...
    def add_linear(self, x: _Described, weight: _Described, /, *rest: int) -> None: ...
    def add_dispatch(
        self,
        name: str,
        overload: str,
        arguments: Sequence[tuple[object, bool]],
        results: list[_Described],
        is_solo: bool,
        /,
    ) -> None: ...
    def add_call(self, call: Callable[[], None], /) -> None: ...
    def run(self) -> None: ...
    def counts(self) -> dict[str, int]: ...
