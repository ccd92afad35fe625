-- Run in the template, and in each database once a dump has added to it.
-- Objects from 16384 on are not the system's.

-- An agent gains no one's rights by calling a function.
UPDATE pg_proc SET prosecdef = false WHERE prosecdef;

-- Many tables get their keys from gen_random_uuid() or its like. Those give the same ids at every
-- load and in every write. The planner puts the new body in place of the call.
DO $$
DECLARE
    name regprocedure;
BEGIN
    FOR name IN
        SELECT oid FROM pg_proc
        WHERE provolatile = 'v' AND pronargs = 0 AND prorettype = 'uuid'::regtype
            AND prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS uuid LANGUAGE sql
            RETURN md5(nextval(%L)::text)::uuid', name, '"sql-env".ids');
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', name);
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO loaders', name);
    END LOOP;
END
$$;

-- An extension's other volatile functions are those that draw random numbers, as pgcrypto's do.
UPDATE pg_proc SET proacl = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)]
WHERE oid >= 16384 AND provolatile = 'v' AND prorettype <> 'trigger'::regtype
    AND prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'));

-- TABLESAMPLE checks no right to its method, and finds it by name. So each gets another type.
UPDATE pg_proc SET prorettype = 'void'::regtype WHERE prorettype = 'tsm_handler'::regtype;
