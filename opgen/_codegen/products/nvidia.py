"""NVIDIA's tensor cores, through PTX."""

import itertools
from collections.abc import Iterator

from opgen_runtime._schedule import RIGHT, SUMS

from ..._lower import Value, constant, select
from ..gpu_team import shuffle
from ..statements import Values
from .multipliers import Multiplier, Run
from .staging import Staged


def _assembly(text: str, constraints: str, args: Values, type: str, count: int, after: Values = ()) -> list[Value]:
    """A PTX instruction that a whole warp makes together, with `count` results."""
    fields = ", ".join([{"u32": "i32"}.get(type, type)] * count)
    whole = Value("warp_assembly", (*args, *after), f"!llvm.struct<({fields})>", (text, constraints, len(args)))
    return [Value("field", (whole,), type, number) for number in range(count)]


def load_matrices(address: Value, turned: bool, after: Value) -> list[Value]:
    """Four squares of 8 from workgroup memory. Each lane gives the address of one of their lines."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return _assembly(text, "=r,=r,=r,=r,r,~{memory}", [address], "u32", 4, [after])


def mma_sync(dtype: str, left: Values, right: Values, sums: Values) -> list[Value]:
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    return _assembly(text, "=f,=f,=f,=f,r,r,r,r,r,r,0,1,2,3", [*left, *right, *sums], "f32", 4)


class _Warps(Multiplier):
    """A warp's sums come in bands of 16 rows, of which each lane has two columns in eight. A store needs more.

    Where the right factor has a line for each column, the lines are staged in an order that gives a lane a run of
    neighbours. Otherwise lanes trade their sums.
    """

    @property
    def _run(self) -> int:
        is_long = self.product.tiling.vectors[SUMS].width == 8 and self.product.stage != "partial"
        return 8 if is_long and self.columns % 32 == 0 else 4

    def column_of(self, line: Value) -> Value:
        within = line % (4 * self._run)
        return line - within + within % 8 // 2 * self._run + within // 8 * 2 + within % 2

    def _band(self, lane: Value, top: Value, sums: Values) -> Iterator[Run]:
        run, row, is_odd = self._run if self.layouts[RIGHT].along_depth else 4, top + lane // 4, (lane % 2).ne(0)
        for start, half in itertools.product(range(0, len(sums), 2 * run), (0, 1)):
            own = [it for block in range(0, 2 * run, 4) for it in sums[start + 2 * half + block :][:2]]
            column = lane % 4 * run
            if not self.layouts[RIGHT].along_depth:
                traded = [shuffle(select(is_odd, a, b), constant(1, "u32"), 32) for a, b in zip(own[:2], own[2:])]
                own = [select(is_odd, odd, even) for odd, even in zip([*traded, *own[2:]], [*own[:2], *traded])]
                column = lane % 4 // 2 * 4 + lane % 2 * 8
            yield Run(row + 8 * half, self.left + column + 2 * start, own)


class MmaSync(_Warps):
    """NVIDIA's warps. `ldmatrix` loads a square of 16 as four of 8, turned if the lines run across the depth."""

    def _square(self, staged: Staged, first: Value, own: int, term: int) -> list[Value]:
        line, own_half, depth_half = self.lane % 8, self.lane // 8 % 2, self.lane // 16
        if staged.layout.along_depth:
            unit = staged.unit(first + own_half * 8 + line, depth_half, own, term // 8)
        else:
            unit = staged.unit(depth_half * 8 + line, first // 8 + own_half, term, own // 8)
        return load_matrices(staged.memory.byte_address(unit), not staged.layout.along_depth, staged.ready)

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        for term in range(0, self.tile.depth, 16):
            rows = [self._square(left, self.top, it, term) for it in range(0, self.rows, 16)]
            squares = [self._square(right, self.left, it, term) for it in range(0, self.columns, 16)]
            pairs = itertools.product(rows, [it[half::2] for it in squares for half in (0, 1)])
            sums = [it for n, (a, b) in enumerate(pairs) for it in mma_sync(self.dtype, a, b, sums[4 * n :][:4])]
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        count = self.columns // 2
        for band in range(self.rows // 16):
            yield from self._band(self.lane, self.top + 16 * band, sums[band * count :][:count])


class Wgmma(_Warps):
    """Hopper's groups of four warps, which multiply 64 rows straight from workgroup memory while the threads go on."""

    swizzles = True

    @property
    def unfinished(self) -> int:
        """With few stages there is room for a second workgroup, which keeps the tensor cores busy instead."""
        return int(self.tile.stages > 3)

    def barrier(self) -> Value:
        """A fence that names no memory would wait for all of the GPU's, in every turn."""
        self.builder.effect("instructions", attr="fence.proxy.async.shared::cta;")
        return super().barrier()

    def _descriptor(self, staged: Staged, own: Value, term: int) -> Value:
        """In units: the address, and the distances of panels and of groups of eight lines. Then the swizzle."""
        unit = staged.start + own * 8 + (term // 8 if staged.layout.along_depth else term * 8)
        address = staged.memory.byte_address(unit) // 16 % 2**14
        return address.to("u64") | (1 if staged.layout.along_depth else 8 * self.tile.depth) << 16 | 64 << 32 | 1 << 62

    def _updated(self, text: str, sums: Values, descriptors: Values, after: Value) -> Values:
        constraints = ["=f"] * len(sums) + ["l"] * len(descriptors) + [*map(str, range(len(sums))), "~{memory}"]
        return _assembly(text, ",".join(constraints), [*descriptors, *sums], "f32", len(sums), [after])

    def start(self, left: Staged, right: Staged, sums: Values) -> Values:
        count, turned = len(sums), ", ".join(str(int(not it.along_depth)) for it in self.layouts)
        text = (
            f"wgmma.mma_async.sync.aligned.m64n{self.columns}k16.f32.{self.dtype}.{self.dtype} "
            f"{{{', '.join(f'${it}' for it in range(count))}}}, ${count}, ${count + 1}, 1, 1, 1, {turned};"
        )
        self.builder.effect("instructions", attr="wgmma.fence.sync.aligned;")
        for term in range(0, self.tile.depth, 16):
            descriptors = [self._descriptor(left, self.top, term), self._descriptor(right, self.left, term)]
            sums = self._updated(text, sums, descriptors, left.ready)
        self.builder.compute(sums)
        self.builder.effect("instructions", attr="wgmma.commit_group.sync.aligned;")
        return sums

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        self.builder.effect("instructions", attr=f"wgmma.wait_group.sync.aligned {self.unfinished};")
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        sums = self._updated("wgmma.wait_group.sync.aligned 0;", sums, [], self.builder.mark())
        return self._band(self.lane % 32, self.top + self.lane // 32 * 16, sums)
