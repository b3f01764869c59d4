import jax


def softmax(x):
    array = jax.dlpack.from_dlpack(x)  # over the tensor's own memory, so the check's new values reach it
    compiled = jax.jit(jax.nn.softmax).lower(array).compile()
    return lambda: compiled(array)  # kernrig waits for the array that is returned
