"""The gradient of the sparse lightning indexer's KL loss (SparseLightningIndexerKLLossGrad)."""

from tilefwk.ops.indexer.constants import MODEL
from tilefwk.ops.indexer.profile import from_profile
from tilefwk.ops.indexer.record import IndexerGradOp
from tilefwk.ops.indexer.template import IndexerTemplate
from tilefwk.ops.registry import OpKind

KIND = OpKind(IndexerGradOp, {0: IndexerTemplate}, MODEL, from_profile)
