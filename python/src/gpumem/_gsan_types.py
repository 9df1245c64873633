"""The structs of gsan.h."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int, c_size_t, c_uint8, c_uint32, c_void_p

from ._native import to_int

FD = 1
FABRIC = 8
FABRIC_SIZE = 64


def to_handle_type(value: int) -> int:
    kind = to_int(value, "handle_type")
    if kind not in (FD, FABRIC):
        raise ValueError(f"handle_type has unsupported value {kind}")
    return kind


class Rank(Structure):
    _fields_ = (("device", c_int), ("rank", c_int))


class Config(Structure):
    _fields_ = (
        ("ranks", POINTER(Rank)),
        ("rank_count", c_size_t),
        ("num_devices", c_int),
        ("clock_buffer_size", c_int),
        ("handle_type", c_int),
        ("has_rng_seed", c_int),
        ("rng_seed", c_uint32),
    )


class Layout(Structure):
    _fields_ = (
        ("reserve_size", c_size_t),
        ("shadow_cell_size", c_size_t),
        ("state_stride", c_size_t),
    )


class StateLayout(Structure):
    _fields_ = (
        ("global_state", c_void_p),
        ("thread_states", c_void_p),
        ("thread_state_stride", c_size_t),
        ("thread_state_header_size", c_size_t),
        ("num_sms", c_int),
        ("num_threads", c_int),
        ("clock_buffer_size", c_int),
    )


class Regions(Structure):
    _fields_ = (
        ("real", c_void_p),
        ("real_size", c_size_t),
        ("shadow", c_void_p),
        ("shadow_size", c_size_t),
        ("pool", c_int),
    )


class Handle(Structure):
    _fields_ = (("kind", c_int), ("fd", c_int), ("fabric", c_uint8 * FABRIC_SIZE))

    @classmethod
    def of(cls, value: int | bytes, kind: int, name: str) -> Handle:
        if kind == FD:
            return cls(kind, to_int(value, name))  # type: ignore[arg-type]
        if not isinstance(value, bytes):
            raise TypeError(f"{name} must be bytes")
        if len(value) != FABRIC_SIZE:
            raise ValueError(f"{name} must contain exactly {FABRIC_SIZE} bytes, got {len(value)}")
        return cls(kind, -1, tuple(value))

    def to_python(self) -> int | bytes:
        return int(self.fd) if self.kind == FD else bytes(self.fabric)


class Shared(Structure):
    _fields_ = (("real", Handle), ("shadow", Handle), ("size", c_size_t), ("pool", c_int))
