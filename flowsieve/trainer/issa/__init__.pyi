from .classifiers import CLASSIFIER_TITLES as CLASSIFIER_TITLES
from .classifiers import create_classifier as create_classifier
from .method import train_issa as train_issa
from .preprocessing import apply_smote_tomek as apply_smote_tomek
from .preprocessing import encode_rows as encode_rows
from .selection import get_default_epoch_count as get_default_epoch_count
from .selection import select_features as select_features
