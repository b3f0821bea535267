"""How the workgroups of a cluster pass values along a row, on CUDA.

A cluster's barrier orders all memory, and waits for the whole GPU to do so. Here each value instead travels with
its own signal: a transaction barrier in the receiver's memory, which counts the bytes that have arrived.
"""

from .._lower import Value, bits_type, constant, unpack
from .gpu_memory import Shared
from .statements import Builder


class Mailbox:
    def __init__(self, builder: Builder, thread: Value, cluster: int) -> None:
        self._builder, self._thread, self._cluster, self._exchanges = builder, thread, cluster, 0
        # A workgroup can be one exchange ahead of another but never two, so two barriers take turns.
        self._barriers = Shared(builder, "barriers", "u64", 2)
        first = self._barriers.byte_address(constant(0, "u32"))
        builder.when(thread.eq(0), lambda: builder.effect("open_mailbox", first))
        builder.effect("cluster_arrive_relaxed")

    def exchange(self, value: Value) -> Value:
        """Send the workgroup's value to all. A thread gets that of the rank that its lowest bits give."""
        builder, thread, cluster, number = self._builder, self._thread, self._cluster, self._exchanges
        self._exchanges += 1
        type, rank = bits_type(value.type), Value("cluster_rank", (), "u32")
        letters = Shared(builder, f"letters{number}", type, cluster * value.lanes)
        barrier = self._barriers.byte_address(constant(number % 2, "u32"))
        builder.compute([value])
        if number == 0:  # Until all have opened theirs.
            builder.effect("cluster_wait")

        def send() -> None:
            for field, bits in enumerate(unpack(value.reinterpret(type))):
                builder.effect("send", letters.byte_address(rank + field * cluster), barrier, thread, bits)

        size = cluster * value.lanes * value.bits // 8
        builder.when(thread.eq(0), lambda: builder.effect("expect_bytes", barrier, attr=size))
        builder.when(thread < cluster, send)
        builder.effect("await_bytes", barrier, attr=number // 2 % 2)
        mine = [(thread & cluster - 1) + field * cluster for field in range(value.lanes)]
        return letters.read_sent(mine, builder.mark()).reinterpret(value.type)
