"""Two Triton kernels that communicate through symmetric memory."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl

PROGRAMS = 4  # of the all-reduce: each needs a word of every signal pad for each rank
TILE = 32


@triton.jit
def barrier(pads, rank, WORLD: tl.constexpr):
    """Wait for the program with this one's number on every rank. It leaves the pads at zero."""
    pads = pads.to(tl.pointer_type(tl.uint64))
    slots = tl.program_id(0) * WORLD
    tl.debug_barrier()
    for peer in range(WORLD):
        theirs = tl.load(pads + peer).to(tl.pointer_type(tl.int32))
        while tl.atomic_cas(theirs + slots + rank, 0, 1, sem="release", scope="sys") != 0:
            pass
    own = tl.load(pads + rank).to(tl.pointer_type(tl.int32))
    for peer in range(WORLD):
        while tl.atomic_cas(own + slots + peer, 1, 0, sem="acquire", scope="sys") != 1:
            pass
    tl.debug_barrier()


@triton.jit(do_not_specialize=["rank"])
def sum_of_peers(x, out, buffers, pads, count, rank, WORLD: tl.constexpr, BLOCK: tl.constexpr):
    buffers = buffers.to(tl.pointer_type(tl.uint64))
    first, stride = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    own = tl.load(buffers + rank).to(x.dtype)
    for start in range(first, count, stride):
        at = start + tl.arange(0, BLOCK)
        tl.store(own + at, tl.load(x + at, at < count), at < count)
    barrier(pads, rank, WORLD)  # every buffer is full
    for start in range(first, count, stride):
        at = start + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for peer in range(WORLD):
            theirs = tl.load(buffers + peer).to(x.dtype)
            total += tl.load(theirs + at, at < count).to(tl.float32)
        tl.store(out + at, total, at < count)
    barrier(pads, rank, WORLD)  # every buffer may be filled again


def one_shot_all_reduce(x, buffer, kernel=sum_of_peers):
    """Sum `x` over the ranks. Each copies it to its symmetric `buffer`, and reads everyone's."""
    handle = symmetric.rendezvous(buffer, dist.group.WORLD)
    x = x.contiguous()
    out = torch.empty_like(x)
    tables = handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev
    kernel[(PROGRAMS,)](x, out, *tables, x.numel(), handle.rank, handle.world_size, BLOCK=256)
    return out


@triton.jit
def matmul_as_rows_arrive(a, b, out, arrived, rows, inner, columns, TILE: tl.constexpr):
    """Each program computes a tile of one rank's `rows` rows, once that rank's flag is set."""
    source = tl.program_id(0)
    while tl.atomic_add(arrived + source, 0, sem="acquire") == 0:
        pass
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, inner, TILE):
        k = start + tl.arange(0, TILE)
        left_at = (source * rows + row) * inner + k[None, :]
        left = tl.load(a + left_at, (row < rows) & (k[None, :] < inner), other=0)
        right_at = k[:, None] * columns + column
        right = tl.load(b + right_at, (k[:, None] < inner) & (column < columns), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    out_at = (source * rows + row) * columns + column
    tl.store(out + out_at, total, (row < rows) & (column < columns))


def all_gather_matmul(shard, b, buffer, copier):
    """Compute `all_gather(shard) @ b`, while the stream `copier` still fetches the peers' rows."""
    handle = symmetric.rendezvous(buffer, dist.group.WORLD)
    world, (rows, inner), columns = handle.world_size, shard.shape, b.size(1)
    gathered, out = shard.new_empty(world, rows, inner), shard.new_empty(world * rows, columns)
    arrived = torch.zeros(world, dtype=torch.uint32, device=shard.device)
    buffer.copy_(shard)
    handle.barrier()
    copier.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(copier):
        for source in range(world):
            gathered[source].copy_(handle.get_buffer(source, shard.shape, shard.dtype))
            handle.stream_write_value32(arrived, source, 1)
    grid = world, triton.cdiv(rows, TILE), triton.cdiv(columns, TILE)
    matmul_as_rows_arrive[grid](gathered, b.contiguous(), out, arrived, rows, inner, columns, TILE)
    handle.barrier()  # the matmul has seen every flag, so this rank has read all its peers
    return out
