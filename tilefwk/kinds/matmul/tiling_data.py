"""The tiling struct: the sizes, then the fields of the vendor's knowledge bank."""

import struct
from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div
from tilefwk.kinds.matmul.problem import GroupedProduct
from tilefwk.kinds.matmul.tiles import TaskLayout, Tiles


class TilingData(NamedTuple):
    """Little-endian int32 words, in this order."""

    M: int  # rows of the largest group
    N: int
    K: int
    groupNum: int
    usedCoreNum: int
    singleCoreM: int
    singleCoreN: int
    singleCoreK: int
    baseM: int
    baseN: int
    baseK: int
    depthA1: int
    depthB1: int
    stepM: int
    stepN: int
    stepKa: int
    stepKb: int
    iterateOrder: int
    dbL0A: int
    dbL0B: int
    dbL0C: int
    l2MTileCnt: int
    l2NTileCnt: int
    l2MTileBlock: int
    l2NTileBlock: int
    l2IterateOrder: int
    tilingEnable: int  # 1 where K is split over cores

    @classmethod
    def of(cls, problem: GroupedProduct, tiles: Tiles, layout: TaskLayout) -> "TilingData":
        return cls(
            M=problem.rows,
            N=problem.op.n,
            K=problem.op.k,
            groupNum=0 if problem.empty else problem.groups,
            usedCoreNum=int(layout.blocks),
            singleCoreM=tiles.base_m,
            singleCoreN=tiles.base_n,
            singleCoreK=int(layout.slice_k),
            baseM=tiles.base_m,
            baseN=tiles.base_n,
            baseK=tiles.base_k,
            depthA1=tiles.l1_buffers * tiles.step_ka,
            depthB1=tiles.l1_buffers * tiles.step_kb,
            stepM=1,
            stepN=1,
            stepKa=tiles.step_ka,
            stepKb=tiles.step_kb,
            iterateOrder=0,
            dbL0A=tiles.l0_buffers,
            dbL0B=tiles.l0_buffers,
            dbL0C=tiles.l0c_buffers,
            l2MTileCnt=int(layout.bands),
            l2NTileCnt=1,
            l2MTileBlock=int(layout.band_blocks),
            l2NTileBlock=int(layout.column_blocks),
            l2IterateOrder=0,
            tilingEnable=int(layout.slices > 1),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "TilingData":
        return cls._make(WORDS.unpack_from(data))

    def to_bytes(self) -> bytes:
        return WORDS.pack(*self)

    def tiles(self) -> Tiles:
        """Bears any words; what makes no sense comes out as an illegal tiling."""
        return Tiles(
            cores=self.usedCoreNum,
            base_m=self.baseM,
            base_n=self.baseN,
            base_k=self.baseK,
            step_ka=self.stepKa,
            step_kb=self.stepKb,
            l1_buffers=self.depthA1 // max(self.stepKa, 1),
            l0_buffers=self.dbL0A,
            l0c_buffers=self.dbL0C,
            l2_passes=self.l2MTileCnt,
            split_k=ceil_div(max(self.K, 1), max(self.singleCoreK, 1)),
        )


WORDS = struct.Struct(f"<{len(TilingData._fields)}i")
