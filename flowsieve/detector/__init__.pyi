from .behavior.limits import BehaviorLimits as BehaviorLimits
from .file_scorer import FileScorer as FileScorer
from .metrics import format_accuracy as format_accuracy
from .metrics import format_summary as format_summary
from .model_reloader import ModelLoader as ModelLoader
from .service import SERVICE_NAME as SERVICE_NAME
from .service import Detector as Detector
from .settings import DetectorSettings as DetectorSettings
