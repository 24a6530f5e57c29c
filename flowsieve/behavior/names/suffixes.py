"""Registered domains, by the copy of the Public Suffix List that the publicsuffixlist package includes."""

from functools import cache, lru_cache

from publicsuffixlist import PublicSuffixList


@cache
def load_suffix_list(*, only_icann: bool) -> PublicSuffixList:
    """Return the registries' suffixes, and unless `only_icann` also those of providers, such as `github.io`."""
    return PublicSuffixList(only_icann=only_icann)


def find_registered_domain(name: str) -> str | None:
    """Return the registry's suffix of `name` with one more label, or None if `name` has no such label.

    Providers' suffixes are not applied. Anyone can have a domain added to them, which would spread a tunnel's names
    over as many registered domains.
    """
    dot_index = name.rfind(".")
    while dot_index >= 0:
        dot_index = name.rfind(".", 0, dot_index)
        domain = name[dot_index + 1 :]
        if not _is_registry_suffix(domain):
            return domain
    return None


@lru_cache(maxsize=1 << 14)
def _is_registry_suffix(domain: str) -> bool:
    return bool(load_suffix_list(only_icann=True).is_public(domain))
