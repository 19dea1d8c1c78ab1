"""The model of H²-FedMVC and FMCSC, which the callbacks Consensus, SocialLearning and MixtureOfExperts train."""

from fedclust.h2.client import CONTRAST, EXPERTS, GATE, LEADER, PRETRAIN, AutoencoderClient

__all__ = ["CONTRAST", "EXPERTS", "GATE", "LEADER", "PRETRAIN", "AutoencoderClient"]
