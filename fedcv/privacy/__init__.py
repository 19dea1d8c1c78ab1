"""The parts of differential privacy and of secure sums. The callbacks SampleDP, ClientDP and SecureSum join them."""

from fedcv.privacy.accounting import epsilon_of, noise_for
from fedcv.privacy.mechanism import DifferentialPrivacy, find_privacy
from fedcv.privacy.secure import MaskedSum

__all__ = ["DifferentialPrivacy", "MaskedSum", "epsilon_of", "find_privacy", "noise_for"]
