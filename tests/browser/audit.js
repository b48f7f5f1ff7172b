// Leaves two tokens of each kind in a listing. The text stays, and so does its layout.
window.thinTokens = () => {
  for (const code of document.querySelectorAll("pre > code")) {
    const tokens = {};
    for (const token of code.querySelectorAll("span[class]")) {
      tokens[token.className] = (tokens[token.className] ?? 0) + 1;
      if (tokens[token.className] > 2) token.replaceWith(token.textContent);
    }
    code.normalize();
  }
};

// Axe's serious and critical findings on this page. `only` may name the rules to run.
// Nearly all of Axe's time would go to the contrast of thousands of like texts. So it gets two of each
// look, and none of a look that it has passed on an earlier page in this tab.
window.audit = async only => {
  thinTokens();
  // A chart's lines have no text. A closed section of the navigation is open on its own pages.
  for (const lines of document.querySelectorAll(".chart svg[role=img] :is(g, defs):not(:has(text))")) lines.remove();
  const closed = document.querySelectorAll(".md-nav--primary > ul > .md-nav__item--nested:not(.md-nav__item--active)");
  for (const section of [...closed].slice(1)) section.remove();

  // A look is a node's tag, colours and font, with those of all its ancestors.
  const looks = JSON.parse(sessionStorage.looks ?? "{}");
  let known = Object.keys(looks).length;
  const look = node => {
    if (!node) return { id: -1 };
    if (node.lookOfIt) return node.lookOfIt;
    const style = getComputedStyle(node);
    const own = [node.tagName, style.color, style.backgroundColor, style.opacity, style.fontSize, style.fontWeight];
    return (node.lookOfIt = looks[`${look(node.parentElement).id}>${own}`] ??= { id: known++, passed: false });
  };
  const contrast = axe._audit.rules.find(rule => rule.id === "color-contrast");
  const hasText = contrast.matches, tried = {};
  contrast.matches = (node, ...rest) => {
    if (![...node.childNodes].some(child => child.data?.trim()) && !node.matches("input, select, textarea")) return false;
    const { id, passed } = look(node);
    return !passed && (tried[id] ?? 0) < 2 && hasText(node, ...rest) && (tried[id] = (tried[id] ?? 0) + 1) > 0;
  };

  const serious = axe._audit.rules.filter(rule => ["serious", "critical"].includes(rule.impact));
  const runOnly = serious.filter(rule => rule.enabled && !rule.tags.includes("experimental")).map(rule => rule.id);
  // Its preloading would fetch style sheets, which a page on disk may not.
  const options = { runOnly: only ?? runOnly, preload: false, selectors: false, reporter: (raw, _, done) => done(raw) };
  const results = await axe.run(options);

  // A text that is not shown passes too, but with no ratio.
  const { passes, violations } = results.find(({ id }) => id === contrast.id);
  for (const { node, any } of passes) look(node.element).passed ||= any[0].data?.contrastRatio > 0;
  for (const { node } of violations) look(node.element).passed = false;
  sessionStorage.looks = JSON.stringify(looks);
  const faulty = results.filter(each => each.violations.length);
  return faulty.map(each => [each.id, each.violations[0].node.source.slice(0, 120)]);
};
