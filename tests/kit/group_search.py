"""Searching an archive for groups, with the arguments that the dashboard's API takes."""

from rollswarm.node.monitor.group_search import GroupSearch


async def search_groups(archive, names=None, **query):
    return await archive.groups(GroupSearch(**query), names or {})
