// What the page says of each kind of task. Where a kind says nothing, a question's words hold.

const QUESTION = {
  verb: "Query.",
  practice: "Each run is scored on its columns, rows and values. A correct one ends the episode.",
  exam: "Runs only explore. Press Answer when you are sure: it is the one query that is scored.",
  hidden: "Your SQL also runs on hidden data, so a copied answer fails.",
  answer: "Grade this query and end the episode",
  unscored: "Run a query to be scored",
};

const KINDS = {
  repair: { verb: "Repair." },
  write: {
    verb: "Write.",
    practice:
      "Each INSERT, UPDATE or DELETE is scored on the rows that it changes, and a correct one ends the episode. A SELECT only looks.",
    exam: "Runs only show what would change. Press Answer when you are sure: only that SQL is scored.",
    hidden: "Your SQL also runs on hidden data, so copied ids or values fail.",
    answer: "Grade these statements and end the episode",
    unscored: "Run a write to be scored",
  },
  dialogue: {
    practice: "Each run is scored, and a correct one brings the next question. Each question has its own steps, and an equal share of the score.",
    exam: "Runs only explore. Answer is scored, and brings the next question. The scores are shown after the last.",
    answer: "Grade this query and end this question",
  },
};

export const GAIN_RULE = "A wrong repair earns only what it gains over the faulty SQL.";

export const rulesOf = ({ kind }) => ({ ...QUESTION, ...KINDS[kind] });
