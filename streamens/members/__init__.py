"""Base classifiers for ensembles. Each class holds hyperparameters and allocates a pool."""

from streamens.members.base import Member
from streamens.members.bayes.config import Bayes
from streamens.members.cart.config import Cart, Stump
from streamens.members.lda.config import Lda
from streamens.members.linear.config import Linear
from streamens.members.neighbors.config import Neighbors
from streamens.members.tree.config import Tree

__all__ = ["Bayes", "Cart", "Lda", "Linear", "Member", "Neighbors", "Stump", "Tree"]
