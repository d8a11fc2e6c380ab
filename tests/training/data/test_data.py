"""Samplers, iterables and batched fetches: the samples of a step, alone and through failures."""

import itertools
import json
import random
import sys

import datasets
import numpy
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

import seawall
from seawall.training.data import subsets
from tests.support.crew import NO_RETRIES


class Shuffled(IterableDataset):
    """Each epoch has another order and another length."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        values = list(range(17 + 3 * self.epoch))
        random.Random(self.epoch).shuffle(values)
        return iter(values)


def batches_of(new_job, dataset, **loop):
    job, model, _ = new_job()
    seen = []

    def loss(batch):
        seen.append(batch["n"].tolist() if isinstance(batch, dict) else batch.tolist())
        return model[0].weight.sum()

    places = [(step.epoch, step.ends_epoch) for step in job.steps(dataset, **loop) if [step.backward(loss)]]
    return seen, places


@pytest.mark.parametrize(("drop_last", "num_workers"), [(False, 0), (True, 0), (False, 2)])
def test_an_iterable_gives_the_batches_of_a_dataloader(new_job, drop_last, num_workers):
    expected, places, dataset = [], [], Shuffled()
    for epoch in range(3):
        dataset.set_epoch(epoch)
        batches = [each.tolist() for each in DataLoader(dataset, 5, drop_last=drop_last)]
        expected += batches
        places += [(epoch, each is batches[-1]) for each in batches]
    loop = {"batch_size": 5, "epochs": 3, "drop_last": drop_last, "num_workers": num_workers}
    assert batches_of(new_job, Shuffled(), **loop) == (expected, places)


def test_a_sampler_is_run_anew_for_each_epoch_and_alike_in_every_process(new_job):
    def run(seed):
        sampler = WeightedRandomSampler(
            [0] * 10 + [1] * 10, 12, generator=torch.Generator().manual_seed(seed)
        )
        return batches_of(new_job, range(20), batch_size=8, epochs=2, sampler=sampler)

    batches, places = run(1)
    assert ([len(each) for each in batches], places[1]) == ([8, 4, 8, 4], (0, True))
    assert min(itertools.chain(*batches)) >= 10
    assert batches[:2] != batches[2:]
    assert run(2) == (batches, places)


class Counting:
    runs = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.runs += 1
        return iter(range(self.runs, self.runs + 4))


class Drifting(Counting, IterableDataset):
    pass


def numbers(count=24, shards=4):
    return datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset(shards)


@pytest.mark.parametrize(
    ("data", "fix"),
    [
        (lambda: (range(9), DistributedSampler(range(9), 2, 0)), "already splits the data by rank"),
        (lambda: (range(9), BatchSampler(range(9), 2, False)), "pass its sampler"),
        (lambda: (range(9), Counting()), "two orders for one epoch"),
        (lambda: (range(9), [1, 9]), "all below the dataset's, 9"),
        (lambda: (Drifting(), None), "other samples when it was read again"),
        (lambda: (Shuffled(), [0]), "needs a dataset that can be indexed"),
        (lambda: (split_dataset_by_node(numbers(), 0, 2), None), "Remove split_dataset_by_node"),
    ],
)
def test_data_that_would_be_dropped_or_could_not_be_found_again_is_refused(new_job, data, fix):
    dataset, sampler = data()
    with pytest.raises(seawall.Misuse, match=fix):
        new_job()[0].steps(dataset, batch_size=2, max_steps=1, sampler=sampler)


def test_a_streaming_dataset_is_read_by_shard_and_a_pass_has_each_sample_once(new_job):
    parts = [numbers(), numbers().map(lambda row: {"n": row["n"] + 100})]
    both = datasets.interleave_datasets(parts, stopping_strategy="all_exhausted_without_replacement")
    batches, _ = batches_of(new_job, both, batch_size=8, max_steps=6, shuffle=False)
    assert batches[0] == [0, 100, 6, 106, 12, 112, 18, 118]
    assert sorted(itertools.chain(*batches)) == [*range(24), *range(100, 124)]


def test_what_a_streaming_dataset_skips_for_validation_is_never_trained_on(new_job):
    batches, _ = batches_of(new_job, numbers().skip(8), batch_size=8, max_steps=4)
    assert set(itertools.chain(*batches)) == set(range(8, 24))


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: numbers(23),
        lambda: numbers(23, 1),
        lambda: seawall.Stream([range(9), range(9, 23)], iter, transform=lambda n: {"n": n}),
    ],
)
def test_a_stream_is_evaluated_in_one_pass(new_job, dataset):
    assert new_job()[0].evaluate(dataset(), lambda batch: batch["n"].double().mean(), 4) == pytest.approx(11)


def test_the_parts_of_a_hugging_face_dataset_are_told_apart():
    whole = datasets.Dataset.from_dict({"n": range(24), "image": [{"path": "a"}] * 24})
    first, again, second = (subsets.digest(split_dataset_by_node(whole, rank, 2)) for rank in (0, 0, 1))
    assert first == again != second


class Batched(Dataset):
    def __init__(self, noise):
        self.noise, self.calls = noise, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + self.noise()

    def __getitems__(self, indices):
        self.calls += 1
        return [self[index] for index in indices]


def test_a_dataset_that_fetches_many_samples_at_once_is_asked_once_for_a_micro_batch(new_job):
    dataset = Batched(lambda: 0)
    batches, _ = batches_of(new_job, Subset(dataset, range(12)), batch_size=6, epochs=1, shuffle=False)
    assert (batches, dataset.calls) == ([[*range(6)], [*range(6, 12)]], 2)


@pytest.mark.parametrize("noise", [random.random, numpy.random.rand, lambda: torch.rand(()).item()])
def test_its_random_draws_still_do_not_depend_on_the_split(new_job, noise):
    def samples(size):
        batches, _ = batches_of(new_job, Batched(noise), batch_size=6, epochs=1, micro_batch_size=size)
        return list(itertools.chain(*batches))

    assert samples(6) == samples(2)


class AugmentsInBatches(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [index + 100 + random.random() for index in indices]


class AlsoHasPlainSamples(AugmentsInBatches):
    __getitems__ = AugmentsInBatches.__getitems__

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("kind", [AugmentsInBatches, AlsoHasPlainSamples])
def test_an_augmentation_that_only_the_batched_read_makes_is_kept(new_job, kind):
    def samples(size):
        batches, _ = batches_of(new_job, kind(), batch_size=6, epochs=1, micro_batch_size=size, shuffle=False)
        return list(itertools.chain(*batches))

    assert list(map(int, samples(6))) == [*range(100, 112)]
    assert samples(6) == samples(2)


NOTES_ITS_SAMPLES = """
import json, random, sys, seawall, torch
from tests.support.traps import Traps
job, model = seawall.join(), torch.nn.Linear(1, 1)
job.track(model=model)
traps = Traps(job, model)
class Shuffled(torch.utils.data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __iter__(self):
        values = list(range(17 + 3 * self.epoch))
        random.shuffle(values)
        return iter(values)
sampler = torch.utils.data.WeightedRandomSampler(range(1, 31), 23) if sys.argv[1] == "sampler" else None
def loss(batch):
    step.record(mean=batch.double().mean(), squares=(batch.double().square().mean(), len(batch)))
    return model.weight.sum()
for step in job.steps(range(30) if sampler else Shuffled(), batch_size=7, epochs=4, sampler=sampler):
    traps.step = step.number
    traps.reach("body")
    step.backward(loss)
    traps.journal.write("step", step=step.number, place=[step.epoch, step.batch_size], **step.metrics)
"""


@pytest.mark.parametrize("kind", ["iterable", "sampler"])
def test_a_step_has_the_same_samples_after_a_loss_a_join_and_a_resume(crew, tmp_path, kind):
    def steps(job):
        assert job.outcome().succeeded, job.describe()
        noted = (
            [each["step"], each["place"], round(each["mean"], 9), round(each["squares"], 9)]
            for each in job.journal.entries("step")
        )
        return sorted(map(json.loads, set(map(json.dumps, noted))))

    command = [sys.executable, "-c", NOTES_ITS_SAMPLES, kind]
    (tmp_path / "alone").mkdir()
    expected = steps(crew(command, directory=tmp_path / "alone", max_workers=1))
    crew.journal.arm("die", "body", step=5, rank=0)
    for rank in (0, 1):
        crew.journal.arm("notice", "body", step=9, rank=rank)
    job = crew(command, min_workers=2, max_workers=2, checkpoint={}, **NO_RETRIES)
    assert steps(job) == expected
    assert len({each["pod"] for each in job.journal.entries("step")}) >= 4
