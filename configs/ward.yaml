# WARD (Martinel and Micheloni, CVPR Workshops 2012): 70 people, 3 cameras. Give --data.path.
# The other two folds are --data.unseen_cameras 1 and 2.
include: reid
data:
  init_args:
    unseen_cameras: [3]
    test_subjects: 36-70
