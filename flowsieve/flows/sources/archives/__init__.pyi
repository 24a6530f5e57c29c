from .members import ArchiveExpander as ArchiveExpander
from .members import Member as Member
from .members import is_archive as is_archive
from .members import read_head as read_head
