"""The trainer's oracles against worked examples and against other people's code."""

import dataclasses

import numpy as np
import pytest

from mlconform.contracts.trainer import Adam, Conventions, Sgd
from mlconform.contracts.trainer.harness.problems import SCHEDULE, probe, with_tokens
from mlconform.contracts.trainer.harness.video_problems import (
    small_model,
    video_batch,
    video_weights,
)
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.oracles import video_model as video_oracle
from mlconform.contracts.trainer.oracles.ranking_metrics import average_precision, ranking


@pytest.mark.parametrize("rule", [Sgd(), Sgd(momentum=0.8), Adam()], ids=str)
@pytest.mark.framework("torch")
def test_training_is_torchs_in_float64(rule):
    import torch

    job = probe("cpu", optimizer=rule, l2=0.1, clip=0.4, schedule=SCHEDULE)
    kernel, bias = (torch.tensor(w, dtype=float, requires_grad=True) for w in job.weights.values())
    optimizer = (
        torch.optim.Adam([kernel, bias], betas=(rule.beta_1, rule.beta_2), eps=rule.epsilon)
        if isinstance(rule, Adam)
        else torch.optim.SGD([kernel, bias], momentum=rule.momentum)
    )
    losses = []
    for step in range(job.steps):
        rows = slice(step % 4 * 4, step % 4 * 4 + 4)
        inputs, labels = (
            torch.tensor(a[rows], dtype=float) for a in (job.train.inputs, job.train.labels)
        )
        loss = torch.nn.functional.binary_cross_entropy_with_logits(inputs @ kernel + bias, labels)
        losses.append(loss + 0.05 * kernel.square().sum())
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_([kernel, bias], 0.4)
        optimizer.param_groups[0]["lr"] = SCHEDULE[step]
        optimizer.step()

    trajectory = oracle.train(job, Conventions())

    # torch adds 1e-6 to the norm that it clips by.
    assert trajectory.weights[-1]["kernel"] == pytest.approx(kernel.detach().numpy(), abs=2e-5)
    assert trajectory.losses == pytest.approx([loss.item() for loss in losses], abs=2e-5)


@pytest.mark.framework("torch")
def test_the_token_model_under_adamw_is_torchs_in_float64():
    import torch

    job = probe("cpu", optimizer=Adam(), rate=0.1, weight_decay=0.3, warmup=4, accumulate=2)
    job = with_tokens(job, masked=True)
    embedding, positions, bias = (torch.tensor(w, dtype=float) for w in job.weights.values())
    groups = [{"params": [embedding.requires_grad_()]}]
    groups += [{"params": [bias.requires_grad_()], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.1, (0.8, 0.95), 1e-12, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 4))
    ids = torch.tensor(job.train.inputs)
    labels = torch.tensor(np.where(job.train.mask, job.train.labels, -100))
    for step in range(job.steps):
        rows = slice(step % 2 * 8, step % 2 * 8 + 8)
        logits = (embedding[ids[rows]] + positions) @ embedding.T + bias
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    run = oracle.train(job, Conventions())

    for name, due in zip(job.weights, (embedding, positions, bias), strict=True):
        assert run.weights[-1][name] == pytest.approx(due.detach().numpy(), abs=1e-9)
    assert run.losses[-1] == pytest.approx(loss.item(), abs=1e-9)


def test_average_precision_divides_by_all_positives():
    entries = [(0.7, True), (0.9, True), (0.8, False)]

    assert average_precision(entries, positives=4) == pytest.approx((1 / 1 + 2 / 3) / 4)


def test_the_metrics_of_a_worked_example():
    scores = np.array([[0.9, 0.6, 0.1, 0.05], [0.8, 0.7, 0.3, 0.02]])
    labels = np.array([[1, 0, 1, 0], [0, 1, 0, 0]])

    assert ranking(scores, labels) == pytest.approx(
        {
            "hit_at_one": (1 + 0) / 2,
            "perr": (1 / 2 + 0) / 2,
            "map": (1 + 1 + 1 / 2 + 0) / 4,
            "gap": (1 / 1 + 2 / 3 + 3 / 6) / 3,
        }
    )


def test_a_label_beyond_the_twenty_best_is_missed():
    labels = np.isin(np.arange(30), [0, 20])[None]

    assert ranking(-np.arange(30.0)[None], labels)["gap"] == 1 / 2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"head": "logistic", "pooling": "max"},
        {"pooling": "swap", "mixtures": 2, "cluster_gate": True},
        {"cluster_gate": True, "bottleneck": 4, "input_gate": True},
    ],
    ids=str,
)
@pytest.mark.framework("tensorflow")
def test_dbof_is_the_model_gardens(options, training):
    """Its output gate and its model without batch norm do not work, so those are not compared."""
    from mlconform.targets.model_garden import video as model_garden_video

    model = small_model(**options)
    weights = video_weights(model)
    batch = video_batch(model, [6] * 5 if training else [6, 1, 3, 2, 5], 6)

    theirs = model_garden_video.classify(model, weights, batch, training)

    upstream = dataclasses.replace(Conventions(), gate_norm="after_sigmoid")
    ours = video_oracle.classify(model, weights, batch, training, upstream)
    assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-5)
    assert ours.loss == pytest.approx(theirs.loss, abs=1e-5)
    for name, mean in ours.weights.items():
        assert mean == pytest.approx(theirs.weights[name], abs=1e-5)
