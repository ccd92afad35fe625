--
-- PostgreSQL database dump
--

\restrict L8IbEcme3mUivUfyPAjezhwDj6txhbg5E2Y7H4Ot6U3PqgSmKTxfgbuTrzRodME

-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: species; Type: TYPE; Schema: public; Owner: -
--

CREATE TYPE public.species AS ENUM (
    'cat',
    'dog'
);


SET default_table_access_method = heap;

--
-- Name: pets; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.pets (
    id integer NOT NULL,
    name text NOT NULL,
    species public.species,
    age integer
);


--
-- Name: visits; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.visits (
    id integer NOT NULL,
    pet_id integer,
    day date,
    fee numeric(6,2)
);


--
-- Name: COLUMN visits.fee; Type: COMMENT; Schema: public; Owner: -
--

COMMENT ON COLUMN public.visits.fee IS 'In euros';


--
-- Data for Name: pets; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.pets (id, name, species, age) FROM stdin;
1	Möhre	cat	3
2	Biscuit	dog	9
3	Pixel	cat	7
4	Waffle	dog	\N
5	Comet	dog	1
\.


--
-- Data for Name: visits; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.visits (id, pet_id, day, fee) FROM stdin;
1	1	2023-11-02	40.50
2	2	2024-01-15	82.25
3	2	2024-03-09	19.99
4	3	2024-06-30	55.00
5	5	2025-02-01	31.10
6	1	2024-12-24	12.00
\.


--
-- Name: pets pets_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.pets
    ADD CONSTRAINT pets_pkey PRIMARY KEY (id);


--
-- Name: visits visits_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.visits
    ADD CONSTRAINT visits_pkey PRIMARY KEY (id);


--
-- Name: visits visits_pet_id_fkey; Type: FK CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.visits
    ADD CONSTRAINT visits_pet_id_fkey FOREIGN KEY (pet_id) REFERENCES public.pets(id);


--
-- PostgreSQL database dump complete
--

\unrestrict L8IbEcme3mUivUfyPAjezhwDj6txhbg5E2Y7H4Ot6U3PqgSmKTxfgbuTrzRodME

