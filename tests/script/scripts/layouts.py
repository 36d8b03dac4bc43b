from parcheck import Packed

LAYOUTS = {"layers.*.feed.gate_up.weight": Packed(0, (24, 24, 6))}
MISFIT = {"layers.*.feed.gate_up.weight": Packed(1, 2)}
