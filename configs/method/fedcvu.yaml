# FedCVU by the rules of its paper. SLA is last, so --trainer.callbacks.budget 0.8 and the like reach it.
include: [method/vs_norm, method/cv_align, method/sla]
