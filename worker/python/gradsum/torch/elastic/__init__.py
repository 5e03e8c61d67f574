"""Horovod's elastic API: training that goes on when a machine is lost, leaves or joins."""

from gradsum.torch.elastic.runner import run
from gradsum.torch.elastic.sampler import ElasticSampler
from gradsum.torch.elastic.state import ObjectState, State, TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
