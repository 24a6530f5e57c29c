from .matcher import AllowList as AllowList
