// How the pages refer to the node that serves them.

/** Returns the id of the viewer's own node, or null. A visitor to the public view does not own the node. */
export const viewersNode = (viewer) => (viewer.is_public ? null : viewer.node);
