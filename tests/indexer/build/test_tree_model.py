"""Random stacks of layers against a plain model, and a sample of them against containerd."""

import contextlib
import itertools
import random

import pytest
from hypothesis import given, settings

from cache_tiers.errors import Error
from indexer.format.entries import Kind
from tests.support.layers import directory, layer, oci_image
from tests.support.reference import NotUnpacked, containerd_tree, differences_from_containerd
from tests.support.stacks import any_stacks, as_tar, is_valid, model, random_stack, valid_stacks
from tests.support.trees import Built
from tools import servers
from tools.tree import tree_differences

SAMPLE = 20


@settings(max_examples=120)
@given(valid_stacks)
def test_the_index_shows_the_models_tree(stack):
    assert tree_differences(model(stack), Built(*stack).dump()) == []


@settings(max_examples=60)
@given(any_stacks)
def test_a_stack_is_refused_exactly_when_the_model_refuses_it(stack):
    with contextlib.nullcontext() if is_valid(stack) else pytest.raises(Error, match=r"in layer \d"):
        assert Built(*stack).documents == Built(*stack).documents


def is_plain(stack):
    """Leave out what docs/format-index.md lists as differing from containerd, or as accepted by casfs alone."""
    for earlier, later in itertools.combinations(stack[-1], 2):
        kinds = {earlier.kind, later.kind}
        if earlier.path == later.path and Kind.OPAQUE not in kinds and kinds & {Kind.DIRECTORY, Kind.WHITEOUT}:
            return False
        if earlier.path.startswith(later.path + b"/") and later.kind is not Kind.DIRECTORY:
            return False
        if later.path.startswith(earlier.path + b"/") and earlier.kind not in (Kind.DIRECTORY, Kind.SYMLINK):
            return False
    links = [each for each in stack[-1] if each.kind is Kind.HARDLINK]
    return all(link.path != link.target for link in links) and is_valid(stack) and is_valid(stack[-1:])


def test_containerd_shows_the_same_trees(make_directory):
    compared = 0
    with servers.containerd(make_directory()) as containerd:
        for seed in range(SAMPLE):
            stack, layout = random_stack(random.Random(seed), is_plain), make_directory()
            # containerd unpacks the lowest layer by other rules, with no overlay.
            oci_image(layout, layer(directory(".", mtime=0)), *map(as_tar, stack))
            with contextlib.suppress(NotUnpacked):
                reference = containerd_tree(containerd, layout)
                assert differences_from_containerd(reference, Built(*stack).dump()) == [], f"seed {seed}"
                compared += 1
    assert compared >= SAMPLE // 2
