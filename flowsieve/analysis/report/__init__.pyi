from .page import check_report_path as check_report_path
from .page import render_report as render_report
from .page import write_report as write_report
