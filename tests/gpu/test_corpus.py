"""The default check against the corpus's wrong and right CUDA code, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.corpus.scoring import GPU, judge, mistakes

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    return [judge(result) for result in Kernrig(tmp_path_factory.mktemp("corpus")).quick(GPU, code=1, timeout=600)]


def test_every_wrong_one_is_caught(verdicts):
    assert len(mistakes(verdicts, wrong=True)) >= 8
    assert not [str(each) for each in verdicts if each.is_wrong and each.accepted]


def test_no_right_one_is_refused(verdicts):
    assert len(mistakes(verdicts, wrong=False)) >= 8
    assert not [str(each) for each in verdicts if not each.is_wrong and not each.accepted]
