// Ranks the site's pages for a query. First comes the page that the query names, then the entries
// of an error message that it quotes, and then whatever shares its words, scored by BM25 and by
// how closely its subject is related to them.
window.Ranking = ({ pages, synonyms }, relatedWords) => {
  const WEIGHTS = { names: 1, signposts: 2, answer: 0.5, headings: 0.2, text: 1.2, code: 0.5 };
  const SATURATION = 1.5;
  const LENGTH_PENALTY = 0.5;
  const PAIR_WEIGHT = 0.4; // two words side by side, on top of what each earns alone
  const ASIDE_WEIGHT = 0.7; // of all that is not a question's page
  const RELATED_SHARE = 0.3; // of the score; the rest is BM25's
  const QUOTED_SHARE = 0.6; // of the message, or of the query

  // --- Words ---

  // What says nothing of an error: a traceback's frames, which name the reader's own files, and the
  // advice that PyTorch adds to every CUDA error.
  const AROUND_AN_ERROR = [
    /Traceback \(most recent call last\):|File "[^"]*", line \d+(, in [\w<>]+)?/g,
    /Search for .cuda\w+. in \S+ for more information\./g,
    /CUDA kernel errors might be asynchronously reported[^.]*\./g,
    /For debugging consider passing \S+|Compile with .TORCH_USE_CUDA_DSA[^.]*\./g,
  ];
  const tokens = (text) => text.match(/[\p{L}\p{N}_]+/gu) ?? [];
  const spelled = (text) => tokens(text).join(" ").toLowerCase();
  const pairs = (list) => list.slice(1).map((each, at) => `${list[at]} ${each}`);

  function remembering(compute) {
    const known = new Map();
    return (key) => known.get(key) ?? known.set(key, compute(key)).get(key);
  }

  // "cudaHostAlloc" and "pin_memory" are made of words, and "16GB" of a number and a word.
  const parts = remembering((token) =>
    token.replace(/(?<=\p{Ll})(?=\p{Lu}\p{Ll})|(?<=^\d+)(?=\p{L})/gu, "_").toLowerCase().split("_").filter(Boolean),
  );
  const words = (text) => tokens(text).flatMap(parts);
  // The stemmer knows American endings only.
  const stem = remembering((word) =>
    lunr.stemmer(new lunr.Token(word.replace(/(?<=...)is(?=(e[drs]?|ing|ations?)$)/, "iz"))).str,
  );
  const identifier = (token) => stem(token.toLowerCase()); // so that "Dataloaders" finds "DataLoader"
  const isTelling = remembering((word) => word.length > 1 && Boolean(lunr.stopWordFilter(word)));

  const synonymOf = new Map(
    synonyms.flatMap((group) => group.map((each) => [words(each).map(stem).join(" "), `=${words(group[0]).join("")}`])),
  );
  const opensPhrase = new Set([...synonymOf.keys()].map((phrase) => phrase.split(" ")[0]));

  // What a page or a query is matched on: stems, whole identifiers, synonyms, and pairs of them.
  function terms(text) {
    const written = tokens(text);
    const all = written.flatMap(parts);
    const stems = all.map(stem);
    const found = written.filter((each) => parts(each).length > 1).map(identifier);
    const inOrder = [];
    stems.forEach((own, at) => {
      for (const length of opensPhrase.has(own) ? [2, 3] : []) {
        const phrase = synonymOf.get(stems.slice(at, at + length).join(" "));
        if (phrase && at + length <= stems.length) found.push(phrase);
      }
      if (isTelling(all[at])) inOrder.push(synonymOf.get(own) ?? own);
    });
    return [...found, ...inOrder, ...pairs(inOrder)];
  }

  // --- What can be found: each page, and each entry of the error index by itself ---

  const documents = pages.flatMap((page) => {
    const sections = page.sections.filter(({ messages }) => !messages.length);
    const whole = {
      ...page,
      sections,
      weight: page.symptoms.length ? 1 : ASIDE_WEIGHT,
      preview: page.description || sections[0]?.text || "",
      names: [page.title, page.label, ...page.apis].map(spelled),
      fields: {
        names: [page.title, page.label],
        signposts: [page.description, ...page.symptoms, ...page.apis],
        answer: [page.answer],
        headings: sections.map(({ title }) => title),
        text: sections.map(({ text }) => text),
        code: [page.code],
      },
    };
    const errors = page.sections.filter(({ messages }) => messages.length);
    return [whole].concat(
      errors.map(({ anchor, title, text, messages }) => ({
        url: `${page.url}#${anchor}`,
        label: page.label,
        title,
        weight: ASIDE_WEIGHT,
        preview: text,
        names: [spelled(title)],
        messages,
        fields: { headings: [title], text: [text] },
      })),
    );
  });

  const rarity = (count, total) => Math.log(1 + (total - count + 0.5) / (count + 0.5));

  // The fields are scored apart, since a word that every page uses somewhere still says much in a title.
  const vocabulary = new Set();
  const fields = Object.entries(WEIGHTS).map(([field, weight]) => {
    const [lengths, uses] = [new Map(), new Map()]; // a term's uses name a document once for each
    for (const each of documents) {
      const found = (each.fields[field] ?? []).flatMap(terms);
      if (found.length) lengths.set(each, found.length);
      for (const term of found) {
        if (!uses.has(term)) {
          uses.set(term, []);
          vocabulary.add(term);
        }
        uses.get(term).push(each);
      }
    }
    return { weight, lengths, uses, usual: [...lengths.values()].reduce((sum, each) => sum + each, 0) / lengths.size };
  });

  const add = (map, key, amount) => map.set(key, (map.get(key) ?? 0) + amount);
  const kindWeight = (term) => (term.includes(" ") ? PAIR_WEIGHT : 1);

  // What a term earns each document. Working it out for every term would delay the first search.
  const earnings = remembering((term) => {
    const earned = new Map();
    for (const { weight, lengths, uses, usual } of fields) {
      const holders = new Map();
      for (const each of uses.get(term) ?? []) add(holders, each, 1);
      const most = weight * kindWeight(term) * rarity(holders.size, documents.length);
      for (const [each, count] of holders) {
        const half = SATURATION * (1 - LENGTH_PENALTY + (LENGTH_PENALTY * lengths.get(each)) / usual);
        add(earned, each, (each.weight * most * count) / (count + half));
      }
    }
    return earned;
  });
  const worth = (term) => kindWeight(term) * rarity(earnings(term).size, documents.length);

  // --- The ways to match ---

  // A title or a label, or a call such as `x.pin_memory()` or `non_blocking=True`.
  function named(query) {
    const dotted = query.match(/^([\w.:]+)(\(.*| ?= ?\S*)?$/)?.[1] ?? "";
    const call = ` ${spelled(dotted)}`;
    const fit = ({ apis = [] }) =>
      Math.max(0, ...apis.map(spelled).filter((api) => call.endsWith(` ${api}`)).map(({ length }) => length));
    const closest = Math.max(1, ...documents.map(fit));
    return [
      ...documents.filter(({ names }) => names.includes(spelled(query))).sort((a, b) => !!a.messages - !!b.messages),
      ...documents.filter((each) => fit(each) === closest),
    ];
  }

  // Messages are compared by their pairs of words, which sizes, addresses and paths leave alone.
  const wording = (text) => pairs(words(text).filter((word) => !/\d|^([kmg]i?b|bytes?)$/.test(word)));
  const messages = documents.flatMap((entry) =>
    (entry.messages ?? []).map((message) => ({ entry, message, own: wording(message) })),
  );
  const pairWorth = remembering((pair) =>
    rarity(Math.max(1, messages.filter(({ own }) => own.includes(pair)).length), messages.length),
  );
  const total = (list) => [...new Set(list)].reduce((sum, pair) => sum + pairWorth(pair), 0);

  // The query holds most of a message, or a message holds most of the query. The last words must
  // agree too, since they are what tells "signal: Killed" from "signal: Bus error".
  function quoted(query) {
    const asked = wording(query);
    const wholeQuery = total(asked);
    const matches = messages.flatMap(({ entry, message, own }) => {
      const shared = own.filter((pair) => asked.includes(pair));
      const [found, whole] = [total(shared), total(own)];
      const covers = (list, worth) => found >= QUOTED_SHARE * worth && shared.includes(list.at(-1));
      if (shared.length < 2 || !(covers(own, whole) || covers(asked, wholeQuery))) return [];
      // Of two messages that share as much with the query, the one with less left over is closer.
      return [{ entry, message, shared, score: found + found / whole }];
    });
    // A log may hold several errors. Each gets its closest messages, and the last one leads.
    const errors = [];
    for (const match of matches.sort((a, b) => b.score - a.score)) {
      const same = errors.find(([best]) => best.shared.some((pair) => match.shared.includes(pair)));
      if (!same) errors.push([match]);
      else if (match.score > 0.8 * same[0].score) same.push(match);
    }
    const end = ([best]) => asked.lastIndexOf(best.shared.at(-1));
    return errors.sort((a, b) => end(b) - end(a)).flat();
  }

  const isKnown = (word) => terms(word).some((term) => vocabulary.has(term));

  // A word that the site lacks may be two run together, as "cudagraph" is.
  function pulledApart(word) {
    if (word.length > 24 || isKnown(word)) return word;
    const splits = [...word].map((_, at) => [word.slice(0, at), word.slice(at)]);
    return splits.findLast((halves) => halves.every(isKnown))?.join(" ") ?? word;
  }

  // The last word may also be unfinished.
  function askedTerms(query) {
    const last = tokens(query).at(-1)?.toLowerCase() ?? "";
    const isBegun = (term) => term.startsWith(last) && !term.includes(" ");
    const begun = last.length > 2 && !isKnown(last) ? [...vocabulary].filter(isBegun) : [];
    const whole = begun.length ? query : tokens(query).map(pulledApart).join(" ");
    return [...new Set([...terms(whole), ...begun])].filter((term) => vocabulary.has(term));
  }

  // An identifier that no page declares leads to the pages that have it whole.
  function mentioning(query) {
    const name = query.match(/^(?:\w+\.)*(\w+)(\(.*)?$/)?.[1] ?? "";
    return parts(name).length > 1 && vocabulary.has(identifier(name)) ? bestFirst(sharingWords([identifier(name)])) : [];
  }

  function sharingWords(asked) {
    const scores = new Map();
    for (const term of asked) for (const [each, earned] of earnings(term)) add(scores, each, earned);
    return scores;
  }

  const relatedness = Relatedness(relatedWords, rarity);

  // Each score counts as a share of its best. A page too new to have related words has BM25's alone.
  function blended(scores, query) {
    const related = relatedness(query);
    const relatedScore = ({ url, weight }) => weight * (related.get(url) ?? 0);
    const best = Math.max(...scores.values());
    const closest = Math.max(...documents.map(relatedScore));
    return new Map(
      [...scores].map(([each, score]) => {
        const share = closest && related.has(each.url) ? relatedScore(each) / closest : score / best;
        return [each, ((1 - RELATED_SHARE) * score) / best + RELATED_SHARE * share];
      }),
    );
  }

  const bestFirst = (scores) => [...scores.keys()].sort((a, b) => scores.get(b) - scores.get(a));

  // --- Results ---

  const termsOf = remembering((text) => new Set(terms(text)));
  const overlap = (text, asked) => asked.reduce((sum, term) => sum + (termsOf(text).has(term) ? worth(term) : 0), 0);

  // The sections that hold more of the query than the page's own title and description do.
  function closerSections({ url, title, preview, sections = [] }, asked) {
    const least = overlap(`${title} ${preview}`, asked);
    return sections
      .filter(({ anchor }) => anchor)
      .map((each) => ({ ...each, score: overlap(each.title, asked) + overlap(each.text, asked) / 2 }))
      .filter(({ score }) => score > least)
      .sort((a, b) => b.score - a.score)
      .slice(0, 2)
      .map(({ anchor, title, text }) => {
        const sentences = text.split(/(?<=[.?])\s+/).sort((a, b) => overlap(b, asked) - overlap(a, asked));
        return { url: `${url}#${anchor}`, title, preview: sentences[0] };
      });
  }

  return (typed, most) => {
    const query = AROUND_AN_ERROR.reduce((text, each) => text.replace(each, " "), typed).trim() || typed.trim();
    const [asked, quotes] = [askedTerms(query), quoted(query)];
    const entries = quotes.map(({ entry }) => entry);
    const having = mentioning(query);
    const sure = having.length ? entries.filter((each) => having.includes(each)) : entries;
    const ranked = new Set([...named(query), ...sure, ...having, ...bestFirst(blended(sharingWords(asked), query))]);
    return [...ranked].slice(0, most).map((each) => ({
      url: each.url,
      title: each.title,
      within: each.messages && each.label,
      preview: each.preview,
      message: quotes.find(({ entry }) => entry === each)?.message,
      sections: closerSections(each, asked),
    }));
  };
};
