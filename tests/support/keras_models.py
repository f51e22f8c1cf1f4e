SETUP = """
    import time, keras, tensorflow as tf
    keras.utils.set_random_seed(0)
    layers = keras.layers
    class Pause(layers.Layer):
        def call(self, x):
            time.sleep(0)  # in a test's kernel, this waits until the extension has seen the peak so far
            return x
    net = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), layers.Embedding(50, 128), layers.Dropout(0.1),
                            *[layers.Dense(WIDTH, "relu") for _ in range(DEPTH)],
                            Pause(), layers.GlobalAveragePooling1D(), layers.Dense(2)])
    opt, criterion = keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    posts = tf.random.uniform((SAMPLES, LENGTH), 0, 50, tf.int32)
    batches = list(tf.data.Dataset.from_tensor_slices((posts, posts[:, 0] % 2)).batch(BATCH))
    weights = [*net.trainable_variables, keras.Variable(tf.ones(3))]  # the last has no gradient
"""


def setup(**sizes):
    cell = SETUP
    for name, size in sizes.items():
        cell = cell.replace(name, str(size))
    return cell


LONG_INPUTS = setup(LENGTH=512, WIDTH=64, DEPTH=4, SAMPLES=160, BATCH=8)  # 5 MiB on the tape for each batch
LARGE_WEIGHTS = setup(LENGTH=2, WIDTH=1024, DEPTH=11, SAMPLES=8, BATCH=2)  # 41 MiB
