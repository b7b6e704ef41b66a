"""What Optax and Orbax do wrong in training, shown with those two alone."""

import math

import numpy as np
import optax
import orbax.checkpoint as ocp


def saved_and_restored(folder, weights, damage=lambda: None):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.StandardSave({"weights": weights}))
        manager.wait_until_finished()
        damage()
        return manager.restore(1, args=ocp.args.StandardRestore({"weights": weights}))["weights"]


def test_trn_18_overwritten_weights_are_restored(tmp_path):
    # Random bits do not compress, so the file holds them as they are.
    weights = np.frombuffer(np.random.default_rng(0).bytes(100_000), np.float32)

    def damage():
        for path in filter(lambda each: each.is_file(), tmp_path.rglob("*")):
            path.write_bytes(path.read_bytes().replace(weights[1000:1016].tobytes(), bytes(64)))

    restored = saved_and_restored(tmp_path, weights, damage)

    assert weights[1000:1016].all()
    assert not restored[1000:1016].any()


def test_trn_28_a_nan_gradient_is_applied_and_saved(tmp_path):
    weights, sgd = np.zeros(1, np.float32), optax.sgd(0.1)
    updates, _ = sgd.update(np.full(1, math.nan, np.float32), sgd.init(weights))

    restored = saved_and_restored(tmp_path, optax.apply_updates(weights, updates))

    assert np.isnan(restored).all()


def test_trn_47_a_nan_score_displaces_the_best_checkpoint(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, best_fn=min, best_mode="min")

    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, loss in enumerate([0.1, math.nan]):
            manager.save(step, args=ocp.args.StandardSave({"weights": np.ones(1)}), metrics=[loss])
        manager.wait_until_finished()

        assert (manager.best_step(), list(manager.all_steps())) == (1, [1])
