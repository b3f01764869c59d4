mode: ncu
