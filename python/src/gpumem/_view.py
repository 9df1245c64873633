"""How an array lies in memory, and that description as bytes."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

#: Booleans, numbers and opaque items: nothing that holds a pointer.
TYPESTR = re.compile(r"[<>|][biufcV]([1-9][0-9]{0,8})")


class View(NamedTuple):
    shape: tuple[int, ...]
    typestr: str
    #: In bytes; None when dense and row-major.
    strides: tuple[int, ...] | None = None
    readonly: bool = False
    #: DLPack's code, bits and lanes, for an element that no typestr names, such as bfloat16.
    dlpack_type: tuple[int, int, int] | None = None

    @classmethod
    def checked(
        cls,
        shape: Iterable[int],
        typestr: str,
        strides: Iterable[int] | None = None,
        readonly: bool = False,
        dlpack_type: Iterable[int] | None = None,
    ) -> View:
        steps = None if strides is None else tuple(map(operator.index, strides))
        view = cls(tuple(map(operator.index, shape)), typestr, steps, bool(readonly))
        if any(extent < 0 for extent in view.shape):
            raise ValueError(f"the shape has a negative extent: {view.shape}")
        if steps is not None and len(steps) != len(view.shape):
            raise ValueError(f"strides {steps} do not go with shape {view.shape}")
        if dlpack_type is not None:
            code, bits, lanes = map(operator.index, dlpack_type)
            is_in_range = 0 <= code < 1 << 8 and 0 < bits < 1 << 8 and lanes < 1 << 16
            if not is_in_range or bits * lanes != view.item_size() * 8:
                raise ValueError(f"the DLPack type {code, bits, lanes} does not go with {typestr}")
            view = view._replace(dlpack_type=(code, bits, lanes))
        return view._replace(strides=None) if view.is_dense() else view

    def is_dense(self) -> bool:
        """A producer may give any stride where no step is ever taken."""
        dense = self.dense_strides()
        steps = self.strides or dense
        stepped = (axis for axis, extent in enumerate(self.shape) if extent > 1)
        return 0 in self.shape or all(steps[axis] == dense[axis] for axis in stepped)

    def item_size(self) -> int:
        match = TYPESTR.fullmatch(self.typestr)
        if match is None:
            raise ValueError(f"typestr must be like '<f4' or '|u1', not {self.typestr!r}")
        return int(match[1])

    def dense_strides(self) -> tuple[int, ...]:
        item = self.item_size()
        return tuple(item * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def nbytes(self) -> int:
        return self.item_size() * math.prod(self.shape)

    def span(self) -> range:
        """The offsets from the first element that any element touches."""
        if self.strides is None or self.nbytes() == 0:
            return range(self.nbytes())
        reaches = [self.strides[axis] * (extent - 1) for axis, extent in enumerate(self.shape)]
        lowest = sum(reach for reach in reaches if reach < 0)
        return range(lowest, sum(reaches) - lowest + self.item_size())

    def to_bytes(self) -> bytes:
        # Without the last field, a peer on an earlier release can read it too.
        fields = self if self.dlpack_type else self[:-1]
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> View:
        try:
            return cls.checked(*json.loads(data))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the exported buffer's description is damaged: {error}") from None
