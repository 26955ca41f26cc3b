"""Reads a tile of [depth, workers, lanes, 8] tokens for the scan, with 16-byte loads.

A row starts `shift` tokens past a multiple of 8 in memory, so its group g of 8 tokens straddles the aligned vectors g
and g + 1. Taking each of the 8 places from one or the other gives the group's tokens, rotated by `shift`. Order within
a group matters to no sum or maximum, and a group keeps to one call of Philox.
"""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, element, jit, only_if
from mdm_kernels.backends._triton._reader import (
    Reader,
    load,
    may_exclude,
    nothing,
    read,
    screen,
    stored_type,
    value_bytes,
)
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import Row


@jit
def groups(block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[depth, workers, lanes]: the groups of each worker's block."""
    inner = tl.arange(0, PLAN.depth)[:, None, None] * PLAN.lanes + tl.arange(0, PLAN.lanes)[None, None, :]
    return block[None, :, None] * (PLAN.block // 8) + inner


@jit
def _flat(per_worker: tl.tensor, LINES: tl.constexpr) -> tl.tensor:
    """[workers] as a column of [lines * workers]."""
    repeated = tl.broadcast_to(per_worker[None, :, None], (LINES, per_worker.shape[0], 1))
    return tl.reshape(repeated, (LINES * per_worker.shape[0], 1))


@jit
def _first_groups(block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A column of [depth * workers]: the group of each line's first lane."""
    WORKERS: tl.constexpr = block.shape[0]
    return (
        _flat(block, PLAN.depth) * (PLAN.block // 8)
        + tl.arange(0, PLAN.depth * WORKERS)[:, None] // WORKERS * PLAN.lanes
    )


@jit
def _vectors(
    row: Row, shift: tl.tensor, block: tl.tensor, tail: tl.tensor, EDGE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """At an `EDGE`, no vector is read from `tail` on, nor an unaligned first one. Their places hold anything.

    The loads are two-dimensional, with 512 bytes to a line, because only then does every Triton give a warp one line.
    """
    PACKED: tl.constexpr = value_bytes(PLAN.format) == 2  # Pairs of tokens are moved as words.
    UNITS: tl.constexpr = 4 if PACKED else 8  # In a vector.
    WORKERS: tl.constexpr = block.shape[0]
    unit = tl.arange(0, PLAN.lanes * UNITS)[None, :]
    first = _first_groups(block, PLAN)
    turn = _flat(shift, PLAN.depth)
    offset = (first * 8 - turn).to(tl.int64) * value_bytes(PLAN.format)  # fault: aligned-load
    address = _flat(row.reader.start, PLAN.depth) + offset
    pointers = address.to(tl.pointer_type(tl.uint32 if PACKED else stored_type(PLAN.format)))
    pointers = tl.multiple_of(pointers, [16, 16]) + unit  # fault: wide-load
    if EDGE:
        live = _flat(row.live, PLAN.depth)
        vector = first + unit // UNITS
        end = _flat(tail, PLAN.depth)
        early = live & (vector >= (0 if PLAN.aligned else 1)) & (vector < end)
        late = live & (vector + 1 < end)  # fault: end-of-row
    else:
        early = None if PLAN.rows == 1 else _flat(row.live, PLAN.depth)
        late = early
    x = tl.load(pointers, early)
    if not PLAN.aligned:
        following = tl.load(pointers + UNITS, late)
        if PACKED:
            place = unit % 4 * 2
            x ^= (x ^ following) & tl.where(place + 1 < turn, -1, tl.where(place < turn, 0xFFFF, 0)).to(tl.uint32)
        else:
            x = tl.where(unit % 8 < turn, following, x)
    if PLAN.format == "bfloat16":
        x = tl.join(x << 16, x & 0xFFFF0000).to(tl.float32, bitcast=True)
    elif PLAN.format == "float16":
        x = tl.join(x.to(tl.uint16), (x >> 16).to(tl.uint16)).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.reshape(x, (PLAN.depth, WORKERS, PLAN.lanes, 8))


@jit
def _places(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Bits `first` to `end` - 1 of a byte, as far as they lie within it."""
    return (1 << tl.minimum(tl.maximum(end, 0), 8)) - (1 << tl.minimum(tl.maximum(first, 0), 8))


@jit
def _marked(tokens: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """From a bit for each token of a group to a flag for each place of the tile."""
    rotated = (tokens * 0x101) << shift[None, :, None] >> 8
    return (rotated[:, :, :, None] & (1 << tl.arange(0, 8))[None, None, None, :]) != 0


@jit
def _with_vector(
    call: Call, row: Row, x: tl.tensor, shift: tl.tensor, block: tl.tensor, vector: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Read one vector of each worker token by token, and put it into the two groups that share it."""
    token = vector * 8 - shift
    columns = token[None, :, None, None] + tl.arange(0, 8)[None, None, None, :]
    inside = row.live[None, :, None, None] & (columns >= 0) & (columns < call.vocabulary)
    own = screen(call, load(row.reader.start[None, :, None, None], columns, inside, stored_type(PLAN.format)), PLAN)
    place = token[None, :, None] - groups(block, PLAN) * 8
    return tl.where(_marked(_places(place, place + 8), shift), own, x)


@jit
def _edge_tile(
    call: Call, row: Row, shift: tl.tensor, block: tl.tensor, excluding: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """A tile with an end of the row, or with excluded ids."""
    tail = (call.vocabulary + shift) // 8
    group = groups(block, PLAN)
    x = screen(call, _vectors(row, shift, block, tail, True, PLAN), PLAN)
    # The ends are clamped to the block. Were they the same for every tile, they would be hoisted and hold registers.
    if not PLAN.aligned:
        x = _with_vector(call, row, x, shift, block, block * (PLAN.block // 8), PLAN)
    x = _with_vector(call, row, x, shift, block, tl.minimum(tail, (block + 1) * (PLAN.block // 8)), PLAN)
    x = tl.where(_marked(_places(group * 0, call.vocabulary - group * 8), shift), x, nothing(PLAN))
    if excluding:
        exclude = call.params.exclude
        suspects = _places(exclude.low - group * 8, exclude.high - group * 8)
        tabled = only_if(exclude.table != 0, suspects != 0)
        listed = tl.load(element(exclude.table, group, tl.int32), tabled, other=-1)
        x = tl.where(_marked(suspects & listed, shift) & (x < INF), nothing(PLAN), x)
    return x


@jit
def _allowed_tokens(call: Call, row: Row, block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[depth, workers, lanes]: a bit for each token of a group. Bytes are loaded singly, so any alignment will do."""
    WORKERS: tl.constexpr = block.shape[0]
    group = _first_groups(block, PLAN) + tl.arange(0, PLAN.lanes)[None, :]
    left = tl.where(_flat(row.live, PLAN.depth), call.vocabulary, 0) - group * 8  # fault: end-of-mask
    flags = _flat(row.reader.allowed, PLAN.depth).to(tl.pointer_type(tl.uint8))
    if PLAN.allowed == "bits":
        bits = tl.load(flags + group, left > 0, other=0).to(tl.int32)
    else:
        bits = tl.full(group.shape, 0, tl.int32)
        for token in tl.static_range(8):
            bits |= tl.where(tl.load(flags + group * 8 + token, left > token, other=0) != 0, 1 << token, 0)
    return tl.reshape(bits, (PLAN.depth, WORKERS, PLAN.lanes))


@jit
def _token_by_token(call: Call, row: Row, block: tl.tensor, excluding: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """For strided and fused rows, whose parts share no alignment. A warp loads a line of 32 tokens at a time."""
    WORKERS: tl.constexpr = block.shape[0]
    LINES: tl.constexpr = 8 * PLAN.depth
    line = tl.arange(0, LINES * WORKERS)[:, None] // WORKERS
    lane = tl.arange(0, 32)[None, :]
    # Only the race needs a lane's 8 tokens to be a group. Otherwise neighbouring lanes take neighbouring tokens.
    within = (line % PLAN.depth * 32 + lane) * 8 + line // PLAN.depth if PLAN.method == "gumbel" else line * 32 + lane
    reader = Reader(*[_flat(part, LINES) for part in row.reader])
    x = read(call, reader, _flat(row.live, LINES), _flat(block, LINES) * PLAN.block + within, excluding, PLAN)
    return tl.permute(tl.reshape(x, (8, PLAN.depth, WORKERS, 32)), (1, 2, 3, 0))


@jit
def read_tile(
    call: Call, row: Row, shift: tl.tensor, first: tl.tensor, block: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """The tile that starts at token `first`, as `read` would give it. Nothing outside the row is touched."""
    end = first + PLAN.abreast * PLAN.block
    excluding = may_exclude(call, first, end)
    MARGIN: tl.constexpr = 0 if PLAN.aligned else 8  # fault: start-of-row
    if PLAN.strided or PLAN.fused:
        x = _token_by_token(call, row, block, excluding, PLAN)
    elif (first < MARGIN) | (end + MARGIN > call.vocabulary) | excluding:
        x = _edge_tile(call, row, shift, block, excluding, PLAN)
    else:
        x = screen(call, _vectors(row, shift, block, block, False, PLAN), PLAN)
    if PLAN.allowed != "":
        x = tl.where(_marked(_allowed_tokens(call, row, block, PLAN), shift), x, nothing(PLAN))
    return x
