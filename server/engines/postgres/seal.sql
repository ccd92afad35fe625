-- Run in each database once a dump has added to it. Objects from 16384 on are not the system's.

-- An agent gains no one's rights by calling a function.
UPDATE pg_proc SET prosecdef = false WHERE prosecdef;

-- An extension's volatile functions are those that draw random numbers, as pgcrypto's do.
UPDATE pg_proc SET proacl = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)]
WHERE oid >= 16384 AND provolatile = 'v' AND prorettype <> 'trigger'::regtype
    AND prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'));

-- TABLESAMPLE checks no right to its method, and finds it by name. So each gets another type.
UPDATE pg_proc SET prorettype = 'void'::regtype WHERE prorettype = 'tsm_handler'::regtype;
