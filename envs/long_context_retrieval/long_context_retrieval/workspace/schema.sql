CREATE TABLE documents (
    document_id TEXT PRIMARY KEY,
    path TEXT NOT NULL UNIQUE,
    title TEXT NOT NULL,      -- from papers.json, or else pdf_title
    pdf_title TEXT NOT NULL,
    page_count INTEGER NOT NULL,
    sha256 TEXT NOT NULL
);

-- Every PDF seen, read or not, so that neither kind is opened again until it changes.
CREATE TABLE files (
    path TEXT PRIMARY KEY,
    stamp TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    skipped TEXT              -- the reason, or NULL
);

CREATE TABLE pages (
    id INTEGER PRIMARY KEY,
    document_id TEXT NOT NULL REFERENCES documents ON DELETE CASCADE,
    page INTEGER NOT NULL,    -- position in the file, from 1
    text TEXT NOT NULL,
    UNIQUE (document_id, page)
);

CREATE VIRTUAL TABLE pages_fts USING fts5(
    text, document_id UNINDEXED, page UNINDEXED,
    content = 'pages', content_rowid = 'id', tokenize = 'porter unicode61 remove_diacritics 2'
);

CREATE TRIGGER page_added AFTER INSERT ON pages BEGIN
    INSERT INTO pages_fts (rowid, text, document_id, page)
    VALUES (new.id, new.text, new.document_id, new.page);
END;

CREATE TRIGGER page_removed AFTER DELETE ON pages BEGIN
    INSERT INTO pages_fts (pages_fts, rowid, text, document_id, page)
    VALUES ('delete', old.id, old.text, old.document_id, old.page);
END;

-- Each rollout gets its own copy of the three tables below.
CREATE TABLE artifacts (
    artifact_id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    path TEXT,
    content TEXT
);

CREATE TABLE provenance (
    artifact_id TEXT NOT NULL REFERENCES artifacts ON DELETE CASCADE,
    source_id TEXT NOT NULL,  -- a document_id or an artifact_id
    page INTEGER,
    method TEXT NOT NULL
);

CREATE TABLE namespaces (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    writable INTEGER NOT NULL,
    PRIMARY KEY (kind, name)
);

INSERT INTO namespaces VALUES
    ('sql', 'registry', 1), ('sql', 'scratch', 1), ('vector', 'pages', 0), ('graph', 'papers', 1);
