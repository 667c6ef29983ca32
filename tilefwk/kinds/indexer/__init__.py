"""The gradient of the sparse lightning indexer's KL loss (SparseLightningIndexerKLLossGrad)."""

from tilefwk.kinds.indexer.constants import MODEL
from tilefwk.kinds.indexer.profile import from_profile
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.template import IndexerTemplate
from tilefwk.kinds.registry import OpKind

KIND = OpKind(IndexerGradOp, {0: IndexerTemplate}, MODEL, from_profile)
