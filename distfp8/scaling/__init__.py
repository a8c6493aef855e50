"""Where a layer's scales come from: `autocast`, the reduction of amax over ranks, and delayed state."""
