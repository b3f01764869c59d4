mode: external
